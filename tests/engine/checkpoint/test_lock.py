import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from ithaca.engine.checkpoint.lock import RunLock
from ithaca.parallel_state.errors import Failure, Refusal
from tests.ranks import run_ranks

from .helpers import cut, steps_in, store_for, tensors_at


class LockOnAnotherNode(RunLock):
    def __init__(self, *args, **kwargs):
        with mock.patch("ithaca.engine.checkpoint.holder.place_of", return_value=f"node {id(self)}"):
            super().__init__(*args, **kwargs)


def _die_holding(run):
    RunLock(run)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("second", [RunLock, LockOnAnotherNode])
def test_a_second_job_is_refused_until_the_first_ends(tmp_path, second):
    first = RunLock(tmp_path, beat_s=0.02)
    with pytest.raises(Refusal, match=f"in use by another job.*process {os.getpid()}"):
        second(tmp_path, beat_s=0.02)
    first.check()
    first.release()
    second(tmp_path, lease_s=10**6).release()


def test_a_killed_job_does_not_block_its_successor(tmp_path):
    with pytest.raises(RuntimeError, match="ranks died"):
        run_ranks(1, _die_holding, tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "elsewhere")
    RunLock(tmp_path / "here", lease_s=10**6).release()  # on the same node there is no lease to wait for
    LockOnAnotherNode(tmp_path / "elsewhere", lease_s=0.1).release()


@pytest.mark.parametrize("record", ["", "[1", json.dumps({"pid": 1, "place": "another node"})])
def test_of_many_successors_one_wins(tmp_path, record):
    (tmp_path / ".lock").mkdir()
    (tmp_path / ".lock/7").write_text(record)
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(RunLock, tmp_path, 0.1, 0.02) for _ in range(4)]
    (winner,) = [attempt.result() for attempt in attempts if not isinstance(attempt.exception(), Refusal)]
    winner.check()
    winner.release()


def test_a_frozen_job_on_this_node_keeps_its_folder(tmp_path):
    frozen = RunLock(tmp_path, beat_s=10**6)
    with pytest.raises(Refusal):
        RunLock(tmp_path, lease_s=0.1)
    frozen.release()


def test_a_job_that_lost_its_folder_changes_nothing(one_rank, run):
    with store_for(run, keep=1) as store:
        successor = LockOnAnotherNode(run, lease_s=-1)  # as if the first had been frozen for a whole lease
        store.save(4, cut(tensors_at(4)), {})
        with pytest.raises(Failure, match="another job has taken over"):
            store.wait()
        with pytest.raises(Failure, match="another job has taken over"):
            while True:
                store.poll()
                time.sleep(0.05)
    successor.check()
    successor.release()
    assert steps_in(run) == [1, 2, 3]
