"""`ithaca train` as a user runs it."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from ithaca.engine.config.dump import dump_config
from ithaca.engine.data import write_indexed
from tests.engine.runs import column, run_config, stored
from tests.local_cluster import until
from tests.ports import reserved_port, torchrun
from tests.slow_writer import is_writing, slow_writer_env

ITHACA = [sys.executable, "-m", "ithaca.tools"]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(dump_config(run_config(tmp_path, "run")))
    return str(path)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["optimizer.warmup_step=3"], ["optimizer.warmup_step", "optimizer.warmup_steps"]),
        (["parallel.sp=3", "--nproc", "2"], ["parallel.sp=3", "the job has 2"]),
        (["parallel.tp=16", "--nproc", "16"], ["parallel.tp=16", "num_attention_heads=8"]),
        (["data.train=nowhere/web"], ["nowhere/web"]),
        (["data.train=beyond", "parallel.tp=2", "--nproc", "2"], ["beyond.bin", "151935", "vocab_size"]),
        (["data.train=damaged"], ["damaged.idx"]),
    ],
    ids=["unknown key", "ranks", "heads", "missing file", "token id", "damaged file"],
)
def test_bad_input_is_refused_once_with_exit_2(tmp_path, config, arguments, named):
    write_indexed(tmp_path / "beyond", [[1] * 99 + [151935]], np.int32)
    write_indexed(tmp_path / "damaged", [[1] * 99], np.int32)
    os.truncate(tmp_path / "damaged.idx", 40)
    result = subprocess.run([*ITHACA, "train", config, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("error:")) == (2, 1), result.stderr
    assert all(text in result.stderr for text in named) and "Traceback" not in result.stderr
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.slow
def test_sigterm_to_the_whole_group_waits_for_a_slow_save_and_torchrun_resumes_it(tmp_path, config):
    gate, run = tmp_path / "gate", tmp_path / "run"
    gate.touch()
    settings = ["train.steps=100000", "parallel.sp=2", "checkpoint.every=50000", "run.timeout_s=10", "log.wandb=true"]
    environment = os.environ | slow_writer_env(tmp_path, gate=gate)
    job = subprocess.Popen(
        [*ITHACA, "train", config, *settings, "--nproc", "2"], env=environment, start_new_session=True
    )
    try:
        until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)
        os.killpg(job.pid, signal.SIGTERM)
        until(lambda: is_writing(run))
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(40)  # longer than run.timeout_s, and than torchrun would wait
        gate.unlink()
        assert job.wait(120) == 0
    finally:
        job.kill()
    last = column(run, "step")[-1]
    assert [path.name for path in run.glob("checkpoints/step-*")] == [f"step-{last:06}"]
    assert stored(run)[1]["updates"] == last

    wandb_id = (run / "wandb-id.txt").read_text()
    settings += ["parallel.sp=1", "run.timeout_s=600", f"run.stop_at_step={last + 2}"]
    with reserved_port() as port:
        subprocess.run([*torchrun(tmp_path, port), "-m", "ithaca.tools", "train", config, *settings], check=True)
    assert column(run, "step") == list(range(1, last + 3))
    assert (run / "wandb-id.txt").read_text() == wandb_id
    assert json.loads((run / f"checkpoints/step-{last + 2:06}/manifest.json").read_text())["ranks"] == 2
