"""What pruning and clearing must leave."""

import errno
import os
import time

import pytest
import torch.distributed as dist

from ithaca.engine.checkpoint import CheckpointStore, Record, open_checkpoint
from ithaca.engine.checkpoint import folder as folder_module
from ithaca.engine.checkpoint import store as store_module
from ithaca.engine.checkpoint.folder import CheckpointFolder
from ithaca.engine.checkpoint.pins import LEASE_S, pin, pinned, pins_of, unpin
from ithaca.engine.storage.checkpoints import MANIFEST, step_of
from ithaca.parallel_state.errors import Failure, Refusal
from tests.ranks import run_ranks

from .helpers import (
    act_as_a_mounted_bucket,
    assert_holds,
    cut,
    resume,
    save_steps,
    shard,
    steps_in,
    store_for,
    tensors_at,
)


def test_pins_hold_until_they_are_released(one_rank, run, tmp_path):
    future = run / "checkpoints/step-000004"
    assert pin(future, tmp_path / "stage") is None
    with pinned(run, "an export"):
        save_steps(run, [4, 5], keep=1)
        assert steps_in(run) == [3, 4, 5]
    with pytest.raises(Refusal, match=r"step-000004, which is pinned for .*stage"):
        store_for(run, rollback_to="3")
    unpin(future, tmp_path / "stage")
    save_steps(run, [6], keep=1)
    assert sorted(os.listdir(run / "checkpoints")) == [".has-saved", "step-000006"]


def test_a_save_does_not_ask_for_the_manifest_of_every_milestone(one_rank, run, monkeypatch):
    save_steps(run, range(4, 10), keep=2, milestone_every=1)
    asked, is_present = set(), folder_module.is_present
    monkeypatch.setattr(folder_module, "is_present", lambda path: asked.add(path) or is_present(path))
    save_steps(run, [10], keep=2, milestone_every=1)
    assert steps_in(run) == [*range(1, 11)]
    assert {step_of(path.parent) for path in asked if path.name == MANIFEST} == {8, 9, 10}


def test_the_pin_of_a_killed_reader_lapses(one_rank, run):
    with pinned(checkpoint := run / "checkpoints/step-000001", "an eval"):
        (held,) = pins_of(checkpoint)
        os.utime(held.file, (time.time() - LEASE_S - 1,) * 2)
        save_steps(run, [4])
        assert steps_in(run) == [2, 3, 4] and not held.file.exists()


def test_a_read_only_run_is_read_without_a_pin(run):
    (run / "checkpoints").chmod(0o555)
    with pinned(run, "an export"), pinned(run / "missing", "an export"):
        (run / "checkpoints").chmod(0o755)


def test_a_lower_keep_rescues_a_full_disk(one_rank, run, monkeypatch):
    write = store_module.write_checkpoint

    def with_room_for_three(*args):
        if len(steps_in(run)) >= 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*args)

    monkeypatch.setattr(store_module, "write_checkpoint", with_room_for_three)
    with pytest.raises(Failure, match=r"lower checkpoint\.keep"):
        save_steps(run, [4])
    save_steps(run, [4], keep=2)
    assert steps_in(run) == [3, 4]


def _save_on_a_mounted_bucket(run, bucket):
    act_as_a_mounted_bucket(bucket)
    save_steps(run, [1, 2, 3], keep=2, dir=str(bucket / "checkpoints"))
    dist.barrier()
    if dist.get_rank() == 0:
        flip_whole(shard(bucket / "checkpoints/step-000003", 1))
    dist.barrier()
    return resume(run, dir=str(bucket / "checkpoints"))[0]


def flip_whole(path):
    path.write_bytes(path.read_bytes()[::-1])


def test_a_folder_that_cannot_rename_saves_prunes_and_sets_aside(tmp_path):
    bucket = tmp_path / "bucket"
    assert run_ranks(2, _save_on_a_mounted_bucket, tmp_path / "run", bucket) == [2, 2]
    assert steps_in(bucket) == [2]
    flip_whole(shard(aside := bucket / "checkpoints/set-aside/damaged-step-000003", 1))
    assert_holds(open_checkpoint(aside), tensors_at(3))


def test_a_pin_that_comes_while_a_checkpoint_is_removed_holds(one_rank, run, tmp_path, monkeypatch):
    mark = CheckpointFolder.mark

    def pin_meanwhile(path):
        mark(path)
        if path.name == ".unfinished-step-000001":
            pin(run / "checkpoints/step-000001", tmp_path / "stage")

    monkeypatch.setattr(CheckpointFolder, "mark", staticmethod(pin_meanwhile))
    save_steps(run, [4], keep=2)
    assert steps_in(run) == [1, 3, 4]
    assert_holds(open_checkpoint(run / "checkpoints/step-000001"), tensors_at(1))


def test_a_whole_save_counts_although_its_job_never_said_so(one_rank, run):
    (run / "checkpoints/.unfinished-step-000003").touch()
    assert open_checkpoint(run).step == 3 and resume(run) == (3, [])
    (run / "checkpoints/.unfinished-step-000003").touch()
    os.truncate(run / "checkpoints/step-000003/manifest.json", 100)  # the power failed while it was written
    assert open_checkpoint(run, pytest.fail).step == 2 and resume(run) == (2, [])


def test_what_a_killed_job_of_format_1_left_is_cleared_unless_it_is_whole(one_rank, run):
    (run / "checkpoints/step-000003").rename(run / "checkpoints/.scratch-step-000003-1")
    (run / "checkpoints/step-000001").rename(run / "checkpoints/.scratch-old-step-000001")
    assert resume(run) == (3, [])
    assert sorted(os.listdir(run / "checkpoints")) == [".has-saved", "step-000002", "step-000003"]


def test_a_users_own_files_are_neither_cleared_nor_taken_for_a_checkpoint(one_rank, run):
    (notes := run / "checkpoints/.scratch-notes").mkdir()
    (run / "manifest.json").write_text("{}")
    save_steps(run, [4])
    assert notes.exists() and open_checkpoint(run).step == 4


def test_metrics_that_cannot_be_read_lose_no_save(one_rank, run):
    with store_for(run) as store:
        CheckpointStore.save(store, 4, cut(tensors_at(4)), Record.of(store.config, {"samples": 32}, logs={run: 9}))
    assert resume(run) == (4, [])
