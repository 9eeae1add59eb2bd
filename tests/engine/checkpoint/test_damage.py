import builtins
import errno
import gzip
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.checkpoint.files import CorruptCheckpoint
from ithaca.engine.checkpoint.manifest import read_manifest
from ithaca.parallel_state.errors import Failure, Refusal
from tests.ranks import run_ranks

from .helpers import HARMS, assert_holds, files_under, flip, reseal, resume, save_steps, shard, steps_in, tensors_at

NEWEST = "checkpoints/step-000003"
FILES = ["shard-00002", "manifest.json", "index.gz", "state.json", "config.yaml"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_named_set_aside_and_passed_over(one_rank, run, name, harm):
    HARMS[harm](next((run / NEWEST).glob(f"{name}*")))
    before = sorted(files_under(run / NEWEST).values())
    step, (note,) = resume(run)
    assert step == 2 and f"step-000003/{name}" in note
    assert sorted(files_under(run / "checkpoints/set-aside/damaged-step-000003").values()) == before


def test_all_ranks_learn_of_damage_that_one_finds(run):
    flip(shard(run / NEWEST, 3))
    flip(shard(run / "checkpoints/step-000002"))
    results = run_ranks(3, resume, run)
    assert [(step, len(notes)) for step, notes in results] == [(1, 2), (1, 0), (1, 0)]


def test_each_byte_of_the_manifest_counts(run):
    path = run / NEWEST / "manifest.json"
    for position in [*range(60), path.stat().st_size - 1]:  # among them its checksum, and its format
        flip(path, position)
        with pytest.raises(CorruptCheckpoint):
            read_manifest(path.parent)
        flip(path, position)


def test_with_no_good_checkpoint_every_start_stops(one_rank, run):
    for path in (shards := list(run.glob("checkpoints/*/shard-00000-*"))):
        flip(path)
    for _ in range(2):
        with pytest.raises(Refusal, match=r"no checkpoint .* is good.*step-000003.*step-000002.*step-000001"):
            resume(run)
    for path in shards:
        shutil.rmtree(path.parent)
    with pytest.raises(Refusal, match="none is left"):
        resume(run)
    shutil.rmtree(run / "checkpoints")
    assert resume(run) == (None, [])


def test_a_step_can_be_saved_and_set_aside_again(one_rank, run):
    for _ in range(2):
        flip(run / NEWEST / "state.json")
        save_steps(run, [3], keep=1 + len(steps_in(run)))
    assert resume(run) == (3, []) and len(list(run.glob("checkpoints/set-aside/*"))) == 2


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE])
def test_a_file_that_cannot_be_read_just_now_is_not_damage(one_rank, run, monkeypatch, code):
    def unreadable(path, *args, **kwargs):
        if Path(path) == shard(run / NEWEST, 1):
            raise OSError(code, os.strerror(code))
        return builtins.open(path, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(Failure, match=r"shard-00001-\w+\.bin cannot be read") as caught:
        patch.setattr(Path, "open", unreadable)
        resume(run)
    assert caught.value.exit_code == 1 and resume(run) == (3, [])


def test_a_newer_format_is_refused_by_name(one_rank, run):
    reseal(run / NEWEST, format=4)
    for attempt in (resume, open_checkpoint):
        with pytest.raises(Refusal, match=r"has format 4.*upgrade"):
            attempt(run)
    assert steps_in(run) == [1, 2, 3]


def test_opening_changes_nothing_and_never_loads_damage(run):
    flip(shard(run / NEWEST), 5)
    file = shard(run / NEWEST).name
    before, notes = files_under(run), []
    assert open_checkpoint(run, notes.append).step == 2 and file in notes[0]
    with pytest.raises(Refusal, match=f"{file} does not match its checksum"):
        assert_holds(open_checkpoint(run / NEWEST), tensors_at(3))
    assert files_under(run) == before


def test_what_is_no_checkpoint_is_refused(tmp_path):
    with pytest.raises(Refusal, match="holds no checkpoint"):
        open_checkpoint(tmp_path)
    with pytest.raises(Refusal, match="is not a folder"):
        open_checkpoint(tmp_path / "missing")


def _rows(folder):
    count = json.loads((folder / "manifest.json").read_text())["chunks"]
    return np.frombuffer(gzip.decompress((folder / "index.gz").read_bytes()), "<i8").reshape(-1, count).T.copy()


def _with(rows, place, value):
    rows[place] = value
    return gzip.compress(rows.T.tobytes())


FORGERIES = {
    "no gzip": lambda rows: pickle.dumps(rows),
    "a bomb": lambda rows: gzip.compress(bytes(2**26)),
    "too few rows": lambda rows: gzip.compress(rows[1:].T.tobytes()),
    "another stack": lambda rows: _with(rows, (-1, 0), 10**6),
    "another shard": lambda rows: _with(rows, (0, 1), 4),
    "a huge chunk": lambda rows: _with(rows, (0, -2), 2**62),
    "a huge offset": lambda rows: _with(rows, (0, 3), 2**63 - 1),
    "a negative offset": lambda rows: _with(rows, (0, 3), -1),
    "a chunk twice": lambda rows: _with(rows, (1, slice(2, None)), rows[0, 2:]),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_index_is_named(one_rank, run, forgery):
    (run / NEWEST / "index.gz").write_bytes(FORGERIES[forgery](_rows(run / NEWEST)))
    reseal(run / NEWEST)
    with pytest.raises(CorruptCheckpoint, match=r"step-000003/index\.gz"):
        open_checkpoint(run / NEWEST)
    step, (note,) = resume(run)
    assert step == 2 and "step-000003/index.gz" in note


@pytest.mark.parametrize(
    "changes",
    [
        {"chunks": 2**40},
        {"stacks": [["weights/other"]]},
        {"tensors": {"a": [2**61] * 8}, "stacks": [["a"]]},
        {"id": "0"},
    ],
    ids=str,
)
def test_a_forged_manifest_is_corruption(one_rank, run, changes):
    reseal(run / NEWEST, **changes)
    assert resume(run)[0] == 2


def test_no_shard_can_stand_in_for_another_of_its_size(run):
    shutil.copyfile(shard(run / "checkpoints/step-000002"), shard(run / NEWEST))
    with pytest.raises(CorruptCheckpoint, match="does not match its checksum"):
        assert_holds(open_checkpoint(run / NEWEST), tensors_at(3))


def test_a_pipe_in_place_of_a_shard_does_not_block(one_rank, run):
    (path := shard(run / NEWEST)).unlink()
    os.mkfifo(path)
    step, (note,) = resume(run)
    assert step == 2 and "not a regular file" in note
