import os
import threading
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ithaca.engine.cluster import health
from ithaca.engine.cluster.health import check_health, neighbour_rounds, suspects
from ithaca.engine.config.load import load_config
from ithaca.engine.job.job import Job
from ithaca.engine.job.status import FOLDER_VARIABLE, read_statuses
from ithaca.engine.runtime import setup as runtime
from ithaca.engine.training.loop import train
from ithaca.parallel_state.errors import Failure, Refusal
from tests.ranks import run_ranks

NODES = "aabcd"


def check(fault):
    """Rank 2, which is node b, has the fault."""
    os.environ["SLURMD_NODENAME"] = NODES[dist.get_rank()]
    job = Job()
    if job.rank == 2 and fault == "hang":
        torch.mm, health.LIMIT_S = lambda *_: threading.Event().wait(), 0.2
    elif job.rank == 2 and fault:
        name, least_ranks = fault
        real = getattr(dist, name)

        def garbled(output, *args, group, **kwargs):
            real(output, *args, group=group, **kwargs)
            if group.size() >= least_ranks:
                output.view(-1)[5] += 1

        setattr(dist, name, garbled)
    try:
        return check_health(job)
    except Failure as failure:
        return str(failure)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, None),
        ("hang", "rank 2 on b failed the start-up check of its device: no answer in 0.2 s"),
        (("reduce_scatter", 1), "rank 2 on b failed the start-up check of collectives inside the node: reduce_scatter"),
        (("all_reduce", 2), "between a and b failed the start-up check: all_reduce gave 1 wrong values"),
        (("all_to_all_single", 2), "between b and c failed the start-up check: all_to_all gave 1 wrong values"),
    ],
)
def test_all_ranks_fail_alike_and_only_the_faulty_node_is_blamed(fault, message, tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    (result,) = set(run_ranks(len(NODES), check, fault, timeout_s=100))
    assert message in result if fault else result is None
    assert read_statuses(tmp_path) == ({"unfit": {"b"}} if fault else {})


@pytest.mark.parametrize("count", range(1, 9))
def test_each_node_meets_both_neighbours_and_one_at_a_time(count):
    rounds = neighbour_rounds([f"n{number}" for number in range(count)])
    for pairs in rounds:
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
    meetings = Counter(node for pairs in rounds for pair in pairs for node in pair)
    assert [meetings[f"n{number}"] for number in range(count)] == [min(count - 1, 2)] * count


def test_no_node_is_blamed_without_evidence():
    assert suspects([("a", "b")], 2) == suspects([("a", "b")], 5) == set()
    assert suspects([("a", "b"), ("b", "c"), ("c", "a")], 3) == set()


def die_on_the_device():
    os.environ["SLURMD_NODENAME"], torch.mm = "a.b-1", lambda *_: os._exit(139)
    check_health(Job())


def test_a_rank_that_dies_on_its_device_leaves_word(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    with pytest.raises(Exception, match="139"):
        run_ranks(1, die_on_the_device)
    assert read_statuses(tmp_path) == {"trying": {"a.b-1"}}


def train_alone(config):
    train(config, Job())


def test_stop_at_step_counts_as_finished(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/text.txt").write_text("some text " * 20)
    settings = [
        f"run.dir={tmp_path}/run",
        f"data.train={tmp_path}/run/text.txt",
        "data.seq_len=8",
        "run.stop_at_step=1",
    ]
    run_ranks(1, train_alone, load_config("tiny", settings))
    assert set(read_statuses(tmp_path)) == {"run", "finished"}


def choose_without_a_compiler(lacking):
    os.environ["SLURMD_NODENAME"] = node = "ab"[dist.get_rank()]
    with mock.patch.object(runtime, "cpp_compiler_found", lambda: node not in lacking), pytest.raises(Refusal) as said:
        runtime.start_runtime(load_config("tiny", ["train.compile=true"]), Job())
    return str(said.value)


@pytest.mark.parametrize("lacking", ["b", "ab"])
def test_a_node_without_a_compiler_is_unfit(lacking, tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    (said,) = set(run_ranks(2, choose_without_a_compiler, lacking, timeout_s=60))
    assert said.startswith(f"on {lacking[0]}, train.compile=true needs")
    assert read_statuses(tmp_path) == {"unfit": set(lacking)}
