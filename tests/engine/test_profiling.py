"""Profiles of real ranks, into which known delays are planted."""

import contextlib
import gzip
import itertools
import json
import pickle
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ithaca.engine.checkpoint import CheckpointStore
from ithaca.engine.config.run import ProfileConfig
from ithaca.engine.runtime.batches import Batcher
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.training import profiling
from ithaca.engine.training.state import RunState
from ithaca.engine.watch.trace import cpu_memory, time_split
from ithaca.parallel_state import Refusal
from tests.engine.runs import column, rank_train, run, run_config, stored
from tests.local_cluster import until
from tests.ranks import run_ranks

DELAY_S = 0.5  # only lower bounds are asserted, which a slow machine cannot break


def train_with_delays(config):
    """Rank 1 is slow to start step 2's passes, counted from when rank 0 starts them. Every save is slow."""
    compute, save, steps = Trainer.compute_gradients, CheckpointStore.save, itertools.count(1)
    started = Path(config.run.dir).with_name("rank 0 has started")

    def compute_late(*args):
        if next(steps) == 2:
            if dist.get_rank() == 0:
                started.touch()
            else:
                until(started.exists)
                time.sleep(DELAY_S)
        return compute(*args)

    Trainer.compute_gradients = compute_late
    CheckpointStore.save = lambda *args: (time.sleep(DELAY_S), save(*args))[1]
    return rank_train(config)


def test_a_profile_finds_the_delays_and_changes_no_number(tmp_path):
    settings = {"parallel": {"sp": 2}, "train": {"steps": 3}, "checkpoint": {"every": 2}}
    config = run_config(tmp_path, "seen", profile={"steps": [2], "ranks": "all"}, **settings)
    assert "collectives" in run_ranks(2, train_with_delays, config)[0]
    run(tmp_path, "plain", 2, **settings)
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "seen", key) == column(tmp_path / "plain", key)
    torch.testing.assert_close(stored(tmp_path / "seen")[0], stored(tmp_path / "plain")[0], atol=0, rtol=0)

    folder = tmp_path / "seen/profile"
    waiting, late = json.loads((folder / "step-000002.json").read_text())["ranks"]
    assert waiting["collectives_s"] > DELAY_S / 2 and late["other_s"] >= DELAY_S
    for split in (waiting, late):
        assert split["save_s"] >= DELAY_S and split["compute_s"] > 0 and split["data_s"] > 0
        assert sum(value for key, value in split.items() if key.endswith("_s")) == pytest.approx(2 * split["step_s"])
    saves = column(tmp_path / "seen", "save_s")
    assert saves[:2] == [0, 0] and DELAY_S <= saves[2] < column(tmp_path / "seen", "step_s")[2]
    assert b"aten::mm" in gzip.decompress((folder / "step-000002-rank-1.trace.json.gz").read_bytes())
    memory = json.loads((folder / "step-000002-rank-0.memory.json").read_text())
    assert memory["peak_bytes"] > 4 * 101 * 32 and memory["at_the_peak"][0]["count"] > 0
    assert len(list(folder.iterdir())) == 5


def train_with_slow_data(config):
    """Rank 1's delay begins when the batch is asked for, so that reading ahead cannot hide it."""
    read, ask, asked = Batcher.__call__, RunState.next_batch, threading.Event()
    Batcher.__call__ = lambda *args: (asked.wait(), time.sleep(DELAY_S * dist.get_rank()), read(*args))[2]
    RunState.next_batch = lambda *args: (asked.set(), ask(*args))[1]
    return rank_train(config)


def test_a_slow_reader_shows_and_a_profile_that_cannot_be_written_only_warns(tmp_path):
    config = run_config(tmp_path, "run", train={"steps": 1}, profile={"steps": 1, "ranks": 1, "details": True})
    (tmp_path / "run").mkdir()
    (tmp_path / "run/profile").touch()
    said = run_ranks(2, train_with_slow_data, config)[0]
    assert "warning: the profile of step 1 could not be written" in said and "Finished" in said
    assert column(tmp_path / "run", "data_s")[0] > DELAY_S / 2


@pytest.mark.parametrize(
    ("profile", "message"),
    [({"steps": [10]}, "beyond train.steps=9"), ({"steps": [1], "ranks": [1]}, "last rank is 0")],
)
def test_a_profile_that_could_never_be_taken_is_refused(tmp_path, profile, message):
    with pytest.raises(Refusal, match=message):
        run(tmp_path, "run", profile=profile)


def span(category, name, start, stop, thread=1):
    return {"ph": "X", "cat": category, "name": name, "ts": start * 1e6, "dur": (stop - start) * 1e6, "tid": thread}


def test_on_a_gpu_only_the_time_in_which_nccl_runs_alone_is_waiting():
    events = [
        span("gpu_user_annotation", "ithaca: step", 3, 18, 7),
        span("user_annotation", "ithaca: step", 0, 20),
        span("user_annotation", "ithaca: data", 0, 2),
        span("cpu_op", "aten::item", 2, 17),
        span("kernel", "sm90_gemm", 3, 8, 7),
        span("kernel", "ncclDevKernel_AllGather_RING_LL", 6, 11, 8),
        span("kernel", "ncclDevKernel_SendRecv", 10, 13, 9),
        span("kernel", "flash_fwd", 12, 16, 7),
        span("user_annotation", "ithaca: save", 17, 20),
        span("gpu_memcpy", "Memcpy DtoH", 17, 19, 7),
    ]
    expected = {"step": 20, "data": 2, "save": 3, "valid": 0, "compute": 9, "collectives": 4, "other": 2}
    assert time_split(events, on_gpu=True) == {f"{cause}_s": seconds for cause, seconds in expected.items()}


def test_on_a_cpu_a_compiled_graph_computes_except_where_it_calls_a_collective():
    events = [
        span("user_annotation", "ithaca: step", 0, 10),
        span("user_annotation", "gloo:all_to_all", 1, 9, 2),
        span("user_annotation", "## Call CompiledFxGraph f00 ##", 0, 9),
        span("cpu_op", "ithaca::row_matmul", 4, 9),
        span("cpu_op", "aten::mm", 4, 6),
    ]
    split = time_split(events, on_gpu=False)
    assert (split["compute_s"], split["collectives_s"], split["other_s"]) == (6, 3, 1)


def test_the_cpus_snapshot_lists_what_is_alive_at_the_peak(tmp_path):
    with torch.profiler.profile(profile_memory=True) as profiler:
        kept = [torch.ones(1000) for _ in range(3)]
        torch.zeros(1500)
        kept.append(torch.cat(kept))
        kept.clear()
        torch.zeros(2000)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    memory = cpu_memory(json.loads((tmp_path / "trace.json").read_text())["traceEvents"])
    assert memory["peak_bytes"] == 24000
    assert sorted(tuple(entry.values()) for entry in memory["at_the_peak"]) == [
        ("aten::cat", 12000, 1),
        ("aten::ones", 4000, 3),
    ]


def test_a_gpus_snapshot_is_written_even_if_the_step_runs_out_of_memory(tmp_path, monkeypatch):
    """torch's own Python runs, down to the two functions that need a driver."""
    record = mock.create_autospec(torch.cuda.memory._record_memory_history_impl)
    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history_impl", record)
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda *_, **__: [c.args[0] for c in record.call_args_list])
    monkeypatch.setattr(profiling, "profile", lambda **_: contextlib.nullcontext())
    job = SimpleNamespace(rank=0, world_size=1, device=torch.device("cuda"))
    profiler = profiling.Profiler(ProfileConfig(steps=[1]), tmp_path, job, print)
    with pytest.raises(torch.OutOfMemoryError), contextlib.ExitStack() as stack:
        profiler._start(stack, tmp_path / "step")
        raise torch.OutOfMemoryError
    assert pickle.loads((tmp_path / "step.memory.pickle").read_bytes()) == ["all"], "it must still be recording"
    assert [call.args[0] for call in record.call_args_list] == ["all", None]
