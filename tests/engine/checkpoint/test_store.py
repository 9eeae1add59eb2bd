import itertools
import os
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.checkpoint.writer import write_checkpoint
from ithaca.engine.config.load import load_config
from ithaca.parallel_state.errors import Failure, Refusal
from ithaca.parallel_state.pieces import Piece
from tests.local_cluster import until
from tests.ranks import run_ranks
from tests.slow_writer import is_writing, slow_down

from .helpers import (
    Store,
    act_as_a_mounted_bucket,
    assert_holds,
    config_for,
    cut,
    files_under,
    flip,
    resume,
    save_steps,
    shard,
    steps_in,
    store_for,
    tensors_at,
)


@pytest.mark.parametrize("layout", [{"world": 3}, {"world": 4, "tp": 4}, {"world": 2, "pp": 2}, {"world": 1}])
def test_any_layout_loads_the_same_bits(saved_run, layout):
    checkpoint = open_checkpoint(saved_run)
    for rank in range(layout["world"]):
        assert_holds(checkpoint, tensors_at(3), rank=rank, **layout)


def test_stages_and_replicas_write_one_copy_between_them(tmp_path):
    run_ranks(4, save_steps, tmp_path, [1], {"pp": 2, "replicas": 2})
    assert_holds(open_checkpoint(tmp_path), tensors_at(1))
    written = [path.stat().st_size - 8 for path in tmp_path.glob("checkpoints/step-000001/shard-*")]  # one checksum
    assert sum(written) == sum(tensor.nbytes for tensor in tensors_at(1).values())
    assert len(written) == 4 and max(written) < 1.5 * min(written)


def test_pieces_that_leave_a_hole_are_not_saved(tmp_path):
    with pytest.raises(Failure, match="rank 0 failed"):
        run_ranks(2, save_steps, tmp_path, [1], {"rank": 0, "world": 2})
    assert steps_in(tmp_path) == []


def test_a_checkpoint_holds_its_config_and_opens_with_the_manuals_few_lines_of_numpy(saved_run):
    checkpoint = open_checkpoint(saved_run / "checkpoints/step-000002")
    assert (checkpoint.step, checkpoint.state) == (2, {"samples": 16, "dtype": "fp32"})
    assert checkpoint.config == config_for(saved_run).model_dump(mode="json")
    assert load_config(str(checkpoint.path / "config.yaml"), []) == config_for(saved_run)
    manual = (Path(__file__).parents[3] / "docs/checkpoints.md").read_text()
    exec(manual.partition("### Without Ithaca")[2].split("```")[1].removeprefix("python"), names := {})
    for key, tensor in tensors_at(2).items():
        assert torch.equal(torch.from_numpy(names["read_tensor"](checkpoint.path, key)), tensor), key


def test_a_key_or_shape_that_is_not_stored_is_refused(saved_run):
    checkpoint = open_checkpoint(saved_run)
    with pytest.raises(Refusal, match="has no tensor weights/other"):
        checkpoint.load({"weights/other": Piece.whole(torch.empty(3))})
    with pytest.raises(Refusal, match=r"model.norm.weight with shape \[8\], but the model needs \[4\]"):
        checkpoint.load({"weights/model.norm.weight": Piece.whole(torch.empty(4))})


def _save_while_training_goes_on(run):
    gate = run.parent / f"gate-{dist.get_rank()}"
    slow_down(gate=gate)
    live, state = tensors_at(1), {"samples": 8}
    with store_for(run) as store:
        gate.touch()
        store.save(1, cut(live), state)
        for tensor in live.values():
            tensor += 10_000
        state["samples"] += 8
        store.poll()
        assert steps_in(run) == []
        threading.Timer(0.3, gate.unlink).start()
        store.save(2, cut(live), state)  # it has to wait for the first before it reuses the buffers


def test_a_background_save_records_its_own_step(tmp_path):
    run_ranks(2, _save_while_training_goes_on, tmp_path / "slow")
    run_ranks(2, save_steps, tmp_path / "plain", [1, 2], background=False)
    for name, step in itertools.product(("slow", "plain"), (1, 2)):
        checkpoint = open_checkpoint(tmp_path / name / f"checkpoints/step-{step:06d}")
        assert checkpoint.state["samples"] == 8 * step
        assert_holds(checkpoint, tensors_at(step))


def test_a_save_that_is_not_in_the_background_is_whole_on_return(one_rank, tmp_path):
    with store_for(tmp_path, background=False) as store:
        store.save(1, cut(tensors_at(1)), {})
        assert steps_in(tmp_path) == [1]
        store.save(1, cut(tensors_at(1)), {})  # the end of a run often falls on a step that is saved


def _die_with_a_stalled_writer(run):
    save_steps(run, [1], keep=1)
    slow_down(seconds=600)
    store = store_for(run, keep=1)
    store.save(2, cut(tensors_at(2)), {})
    while not is_writing(run):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_last_good_checkpoint_outlives_a_stalled_writer(one_rank, tmp_path):
    with pytest.raises(RuntimeError, match="ranks died"):
        run_ranks(2, _die_with_a_stalled_writer, tmp_path)
    assert is_writing(tmp_path)
    assert resume(tmp_path, keep=1) == (1, [])
    assert not (tmp_path / "checkpoints/step-000002").exists()
    (tmp_path / "checkpoints/step-000002").mkdir()  # as a rank of the killed job may, in a bucket
    (tmp_path / "checkpoints/step-000002/shard-00001-0.bin").touch()
    with pytest.raises(Refusal, match="a killed job left it so"):
        open_checkpoint(tmp_path / "checkpoints/step-000002")
    assert resume(tmp_path, keep=1) == (1, [])
    save_steps(tmp_path, [3], keep=1)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [".has-saved", "step-000003"]


def _copy_before_each_change(run, copies, steps, renames=True, **settings):
    """What a kill would leave, at each moment when the job is about to change its checkpoints."""
    busy, numbers = threading.local(), itertools.count()

    def hook(event, args):
        changes = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") or (
            event == "open" and args[1] in ("w", "x")
        )
        if changes and not getattr(busy, "copying", False) and run.exists():
            busy.copying = True
            shutil.copytree(run, copies / f"{next(numbers):03d}", ignore=shutil.ignore_patterns(".lock"))
            busy.copying = False

    if not renames:
        act_as_a_mounted_bucket(run)
    sys.addaudithook(hook)
    save_steps(run, steps, **settings)
    hook("os.rename", ())


def test_a_kill_at_any_moment_loses_nothing(one_rank, tmp_path):
    run_ranks(1, _copy_before_each_change, tmp_path / "run", tmp_path / "copies", [1, 2], keep=1)
    resumed = []
    for copy in sorted((tmp_path / "copies").iterdir()):
        step, notes = resume(copy, keep=1)
        assert not notes and len(list(copy.glob("checkpoints/step-*"))) == len(steps_in(copy))
        resumed.append(step or 0)
    assert len(resumed) > 20 and resumed == sorted(resumed) and set(resumed) == {0, 1, 2}
    assert steps_in(tmp_path / "run") == [2]


def test_everything_is_flushed_before_the_old_checkpoint_goes(one_rank, tmp_path, monkeypatch):
    save_steps(tmp_path, [1], keep=1)
    flushed, fsync = [], os.fsync

    def record(descriptor):
        status = os.fstat(descriptor)
        flushed.append((status.st_ino, status.st_size, steps_in(tmp_path)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    save_steps(tmp_path, [2], keep=1)
    folder = tmp_path / "checkpoints/step-000002"
    files = [path for path in folder.iterdir() if path.name != "manifest.json"]
    for path in files:
        assert (path.stat().st_ino, path.stat().st_size, [1]) in flushed, path
    moments = [(inode, steps) for inode, _, steps in flushed]
    assert (folder.stat().st_ino, [1]) in moments[moments.index((shard(folder).stat().st_ino, [1])) :]
    for path in folder / "manifest.json", folder, folder.parent:
        assert (path.stat().st_ino, [1, 2]) in moments, path


def test_milestones_stay_when_the_config_changes(one_rank, tmp_path):
    save_steps(tmp_path, range(1, 7), keep=2, milestone_every=4, milestones=[1])
    assert steps_in(tmp_path) == [1, 4, 5, 6]
    save_steps(tmp_path, [7], keep=1, milestones=[5])
    save_steps(tmp_path, [8], keep=1)
    assert steps_in(tmp_path) == [1, 4, 5, 8]


def test_when_a_save_is_due(one_rank, tmp_path, monkeypatch):
    with store_for(tmp_path, every=5, milestone_every=7, milestones=[2], every_minutes=30) as store:
        assert [step for step in range(1, 15) if store.due(step)] == [2, 5, 7, 10, 14]
        assert not store.overdue()
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 1801)
        assert store.overdue()
        store.save(1, cut(tensors_at(1)), {})
        assert not store.overdue()


def test_with_saving_off_nothing_is_written_and_the_folder_is_still_held(one_rank, tmp_path):
    notes = []
    with store_for(tmp_path, notes, every=0, milestones=[1], every_minutes=1e-9) as store:
        assert not store.due(1) and not store.overdue() and "turns all saving off" in notes[0]
        store.save(1, cut(tensors_at(1)), {})
        with pytest.raises(Refusal, match="in use by another job"):
            store_for(tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def _save_onto_a_full_disk(run, full_rank, room):
    with store_for(run, keep=1) as store:
        if dist.get_rank() == full_rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        store.save(
            4,
            cut(tensors_at(4)) | {"large": Piece(torch.ones(8192), (8192 * dist.get_rank(),), (16384,))},
            {"padding": "x" * 2**20},
        )
        with pytest.raises(Failure) as caught:
            while True:
                store.poll()
                time.sleep(0.01)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize(("full_rank", "room"), [(1, 20_000), (0, 500_000)], ids=["in a shard", "in the last files"])
def test_a_full_disk_is_one_clear_error_on_all_ranks(run, full_rank, room):
    before = files_under(run / "checkpoints")
    ((kind, message),) = set(run_ranks(2, _save_onto_a_full_disk, run, full_rank, room))
    assert kind is Failure and "step 4 could not be saved" in message and "File too large" in message
    assert files_under(run / "checkpoints") == before


def _refusal_of(run, deny_rank=None, private=False):
    def deny(event, args):
        if event == "open" and str(args[0]).startswith(str(run / "checkpoints")):
            raise PermissionError(13, "Permission denied", str(args[0]))

    if dist.get_rank() == deny_rank:
        sys.addaudithook(deny)
    if private:
        (run / str(dist.get_rank())).mkdir()
        os.chdir(run / str(dist.get_rank()))
    with pytest.raises(Refusal) as caught:
        store_for(Path("run") if private else run)
    return str(caught.value)


def test_a_folder_that_one_rank_cannot_write_or_see_is_refused_at_the_start(tmp_path):
    (message,) = set(run_ranks(2, _refusal_of, tmp_path, deny_rank=1))
    assert "Permission denied" in message and f"run.dir={tmp_path}" in message
    (message,) = set(run_ranks(2, _refusal_of, tmp_path, private=True))
    assert "rank 1 does not see" in message


def test_a_run_folder_that_is_a_file_is_refused(one_rank, tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(Refusal, match=r"run\.dir=.* cannot be used"):
        store_for(tmp_path / "run")


def test_a_rollback_happens_once(one_rank, run):
    save_steps(run, [2, 3], rollback_to="step-000001")
    assert sorted(path.name for path in run.glob("checkpoints/set-aside/*")) == [
        "rolled-back-step-000002",
        "rolled-back-step-000003",
    ]
    step, (note,) = resume(run, rollback_to="step-000001")
    assert step == 3
    Path(note.partition("delete ")[2]).unlink()
    assert resume(run, rollback_to=str(run / "checkpoints/step-000001"))[0] == 1
    assert len(list(run.glob("checkpoints/set-aside/*"))) == 4


def _steps_seen_before_the_rollback(run):
    with store_for(run, rollback_to="1") as store:
        store.resume_point()
        time.sleep(dist.get_rank())
        seen = steps_in(run)
        store.roll_back()
    return seen


def test_a_rollback_waits_for_a_rank_that_still_loads(run):
    assert run_ranks(2, _steps_seen_before_the_rollback, run) == [[1, 2, 3]] * 2
    assert steps_in(run) == [1]


@pytest.mark.parametrize("renames", [True, False])
def test_a_rollback_survives_a_kill(one_rank, run, tmp_path, renames):
    later = [sorted(files_under(run / f"checkpoints/step-00000{step}").values()) for step in (2, 3)]
    run_ranks(1, _copy_before_each_change, run, tmp_path / "copies", [], renames, rollback_to="1")
    copies = sorted((tmp_path / "copies").iterdir())
    assert {tuple(steps_in(copy)) for copy in copies} == {(1, 2, 3), (1, 2), (1,)}
    assert {resume(copy, rollback_to="1")[0] for copy in copies} == {1}
    for copy in copies:
        aside = [sorted(files_under(path).values()) for path in copy.glob("checkpoints/set-aside/*")]
        assert all(files in aside for files in later), copy


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("step-000009", "no such checkpoint.*step-000001, step-000002, step-000003"),
        ("step-000002", "shard-00001-.* does not match"),
        ("best", "such as step-000500"),
        ("other/checkpoints/step-000001", "is not a checkpoint of"),
    ],
)
def test_a_rollback_that_cannot_work_moves_nothing(one_rank, run, name, message):
    flip(shard(run / "checkpoints/step-000002", 1))
    with pytest.raises(Refusal, match=message):
        store_for(run, rollback_to=name)
    assert resume(run) == (3, [])


def _memory(field):
    return next(1024 * int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith(field))


def _memory_to_save_and_load(run):
    save_steps(run, [1])
    weight = torch.arange(40 * 2**20, dtype=torch.int32).view(torch.float32).view(-1, 1024)
    Path("/proc/self/clear_refs").write_text("5")
    before = _memory("VmRSS")
    with store_for(run) as store:
        for step in (2, 3):
            store.save(step, {"weight": Piece.whole(weight)}, {})
    saving = _memory("VmHWM") - before
    Path("/proc/self/clear_refs").write_text("5")
    before, columns = _memory("VmRSS"), torch.empty(len(weight), 2)
    open_checkpoint(run).load({"weight": Piece(columns, (0, 5), tuple(weight.shape))})
    assert torch.equal(columns.view(torch.int32), weight.view(torch.int32)[:, 5:7])
    return saving / weight.nbytes, (_memory("VmHWM") - before) / weight.nbytes


def test_saving_takes_one_copy_and_loading_a_few_chunks(tmp_path):
    ((saving, loading),) = run_ranks(1, _memory_to_save_and_load, tmp_path)
    assert 0.9 < saving < 1.15 and loading < 0.4


def test_the_first_saves_memory_is_got_a_step_ahead_and_never_over_its_values(one_rank, tmp_path, monkeypatch):
    touched, zero, looked = [], torch.Tensor.zero_, threading.Event()

    def zero_late(pages):
        looked.wait(60)
        time.sleep(0.3)
        touched.append(zero(pages))

    monkeypatch.setattr(torch.Tensor, "zero_", zero_late)
    with store_for(tmp_path, every=2) as store:
        store.divide(cut(tensors_at(1)))
        store.look_ahead(1)
        assert not store._copy._touching
        store.look_ahead(2)
        assert not touched
        looked.set()
        store.save(2, cut(tensors_at(2)), {})
        store.look_ahead(4)
        store.save(4, cut(tensors_at(4)), {})
        assert len(touched) == 1
    assert_holds(open_checkpoint(tmp_path / "checkpoints/step-000002"), tensors_at(2))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_pieces_on_a_gpu(one_rank, tmp_path):
    live = {key: tensor.cuda() for key, tensor in tensors_at(1).items()}
    with store_for(tmp_path) as store:
        store.save(1, cut(live), {})
        for tensor in live.values():
            tensor.zero_()
    assert_holds(open_checkpoint(tmp_path), {key: tensor.cuda() for key, tensor in tensors_at(1).items()})


def test_the_watchdog_hears_of_moving_bytes_but_only_while_they_are_waited_for(one_rank, tmp_path, monkeypatch):
    def write_until_heard(*args):
        write_checkpoint(*args)
        until(lambda: ticks, timeout_s=60)  # or so small a save might be over before the wait begins

    ticks = []
    with Store(config_for(tmp_path), print, lambda: ticks.append(1)) as store:
        store.save(1, pieces := cut(tensors_at(1)), {})
        until(lambda: steps_in(tmp_path))
        assert not ticks
        monkeypatch.setattr("ithaca.engine.checkpoint.store.write_checkpoint", write_until_heard)
        store.save(2, pieces, {})
        store.wait()
        for reading in store.resume_point, lambda: open_and_load(store, tmp_path / "checkpoints/step-000002", pieces):
            assert ticks
            ticks.clear()
            reading()
        assert ticks


def open_and_load(store, path, pieces):
    store.open(path).load(pieces)
