import json
import os
import subprocess
import sys

import pytest

from ithaca.tools import doctor, plan


def test_the_command_reports_a_kernel_that_cannot_run_and_writes_a_file_for_plan(tmp_path, capsys):
    words = ["doctor", "train.device=cpu", "kernels.attention=flash3", "--output", "a b.yaml"]
    done = subprocess.run([sys.executable, "-m", "ithaca.tools", *words], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "error: rank 0: kernels.attention=flash3: cannot run: it needs a GPU\n",
    )
    assert "heads of 128" in done.stdout and "--hardware 'a b.yaml'" in done.stdout
    assert os.listdir(tmp_path) == ["a b.yaml"]
    plan.plan("tiny", [], 2, str(tmp_path / "a b.yaml"), as_json=True)
    assert json.loads(capsys.readouterr().out)["fits"]


@pytest.mark.parametrize(
    ("words", "head_size", "tp"),
    [
        ([], 128, 1),
        (["parallel.tp=64", "model.head_dim=32"], 32, 64),
        (["tiny", "parallel.tp=2"], 16, 2),
        (["lr=1.yaml"], 16, 1),
    ],
)
def test_the_config_is_optional(words, head_size, tp, tmp_path, monkeypatch):
    configs = []
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1.yaml").write_text("extends: tiny")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("ithaca.tools.launch.run_local", lambda main, config, *_: configs.append(config))
    doctor.doctor(words, nproc=tp)
    assert [(config.model.head_size, config.parallel.tp) for config in configs] == [(head_size, tp)]
