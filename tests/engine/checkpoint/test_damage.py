import builtins
import errno
import io
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.checkpoint.chunks import Chunk, StoredTensor, locate_values
from ithaca.engine.checkpoint.files import CorruptCheckpoint
from ithaca.engine.checkpoint.manifest import read_manifest
from ithaca.engine.checkpoint.pickles import read_pickle
from ithaca.parallel_state.errors import Failure, Refusal
from tests.ranks import run_ranks

from .helpers import assert_holds, files_under, flip, reseal, resume, save_steps, steps_in, tensors_at

NEWEST = "checkpoints/step-000003"
FILES = ["__2_0.distcp", ".metadata", "manifest.json", "index.jsonl", "state.json", "config.yaml"]
HARMS = {"flipped": flip, "truncated": lambda path: os.truncate(path, path.stat().st_size - 1), "missing": Path.unlink}


class Payload:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return os.mkdir, (str(self.witness),)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_named_set_aside_and_passed_over(one_rank, run, name, harm):
    HARMS[harm](run / NEWEST / name)
    before = sorted(files_under(run / NEWEST).values())
    step, (note,) = resume(run)
    assert step == 2 and f"step-000003/{name}" in note
    assert sorted(files_under(run / "checkpoints/set-aside/damaged-step-000003").values()) == before


def test_all_ranks_learn_of_damage_that_one_finds(run):
    flip(run / NEWEST / "__3_0.distcp")
    flip(run / "checkpoints/step-000002/__0_0.distcp")
    results = run_ranks(3, resume, run)
    assert [(step, len(notes)) for step, notes in results] == [(1, 2), (1, 0), (1, 0)]


def test_each_byte_of_the_manifest_counts(run):
    path = run / NEWEST / "manifest.json"
    for position in [*range(60), path.stat().st_size - 1]:  # among them its checksum, and the format's 1 turning to 3
        flip(path, position)
        with pytest.raises(CorruptCheckpoint):
            read_manifest(path.parent)
        flip(path, position)


def test_with_no_good_checkpoint_every_start_stops(one_rank, run):
    for shard in (shards := list(run.glob("checkpoints/*/__0_0.distcp"))):
        flip(shard)
    for _ in range(2):
        with pytest.raises(Refusal, match=r"no checkpoint .* is good.*step-000003.*step-000002.*step-000001"):
            resume(run)
    for shard in shards:
        shutil.rmtree(shard.parent)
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
        if Path(path) == run / NEWEST / "__1_0.distcp":
            raise OSError(code, os.strerror(code))
        return builtins.open(path, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(Failure, match=r"__1_0\.distcp cannot be read") as caught:
        patch.setattr(Path, "open", unreadable)
        resume(run)
    assert caught.value.exit_code == 1 and resume(run) == (3, [])


def test_a_newer_format_is_refused_by_name(one_rank, run):
    reseal(run / NEWEST, format=3)
    for attempt in (resume, open_checkpoint):
        with pytest.raises(Refusal, match=r"has format 3.*upgrade"):
            attempt(run)
    assert steps_in(run) == [1, 2, 3]


def test_opening_changes_nothing_and_never_loads_damage(run):
    _, _, file, start, length, _ = json.loads((run / NEWEST / "index.jsonl").read_text().splitlines()[0])[0]
    with (run / NEWEST / file).open("rb") as shard:
        first_value = shard.read()[start : start + length].index(np.float32(30_001).tobytes())
    flip(run / NEWEST / file, start + first_value)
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


def _metadata_with(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    return pickle.dumps(metadata)


def _first(mapping):
    return next(iter(mapping.values()))


FORGERIES = {
    "code": lambda folder, witness: pickle.dumps(Payload(witness)),
    "code in a spare field": lambda folder, witness: _metadata_with(
        folder, lambda metadata: setattr(metadata, "planner_data", Payload(witness))
    ),
    "a path that escapes": lambda folder, _: _metadata_with(
        folder, lambda metadata: setattr(_first(metadata.storage_data), "relative_path", "../step-000002/__0_0.distcp")
    ),
    "a huge tensor": lambda folder, _: _metadata_with(
        folder, lambda metadata: setattr(_first(metadata.state_dict_metadata), "size", torch.Size([2**40, 8]))
    ),
    "a huge memo": lambda *_: b"\x80\x04Nr\xff\xff\xff\x7f.",
    "a huge string": lambda *_: b"\x80\x04\x8e" + (2**50).to_bytes(8, "little"),
    "a deep key": lambda *_: b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.",
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_forged_metadata_is_named_and_never_run(one_rank, run, tmp_path, forgery):
    (run / NEWEST / ".metadata").write_bytes(FORGERIES[forgery](run / NEWEST, tmp_path / "ran"))
    reseal(run / NEWEST)
    with pytest.raises(CorruptCheckpoint, match=r"step-000003/\.metadata"):
        open_checkpoint(run / NEWEST)
    step, (note,) = resume(run)
    assert step == 2 and "step-000003/.metadata" in note and not (tmp_path / "ran").exists()


def test_a_forged_shard_is_named_and_never_run(one_rank, run, tmp_path):
    _, _, file, start, length, _ = json.loads((run / NEWEST / "index.jsonl").read_text().splitlines()[0])[0]
    torch.save(Payload(tmp_path / "ran"), archive := io.BytesIO())
    with (run / NEWEST / file).open("r+b") as shard:
        shard.seek(start)
        shard.write(archive.getvalue().ljust(length, b"\0")[:length])
    reseal(run / NEWEST)
    with pytest.raises(CorruptCheckpoint, match=f"{file} .* would run posix.mkdir"):
        assert_holds(open_checkpoint(run / NEWEST), tensors_at(3))
    assert resume(run)[0] == 2 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("index.jsonl", '"__0_0', '"../step-000002/__0_0'), ("index.jsonl", "[3,8]", "[3000000000,8]")],
)
def test_a_forged_index_is_named(run, name, old, new):
    path = run / NEWEST / name
    path.write_text(path.read_text().replace(old, new, 1))
    reseal(path.parent)
    with pytest.raises(CorruptCheckpoint, match="has an invalid entry"):
        open_checkpoint(path.parent)


def test_a_pipe_in_place_of_a_shard_does_not_block(one_rank, run):
    (run / NEWEST / "__0_0.distcp").unlink()
    os.mkfifo(run / NEWEST / "__0_0.distcp")
    step, (note,) = resume(run)
    assert step == 2 and "not a regular file" in note


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(PLAIN, st.sampled_from([2, 4, 5]))
def test_plain_data_reads_as_pickle_reads_it(value, protocol):
    assert read_pickle(pickle.dumps([value, value], protocol)) == [value, value]


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=6))
def test_an_altered_archive_is_found_or_damage(tmp_path_factory, edits):
    torch.save(torch.arange(6.0).view(2, 3), archive := io.BytesIO())
    content = bytearray(archive.getvalue())
    for position, value in edits:
        content[position * 7 % len(content)] = value
    (path := tmp_path_factory.getbasetemp() / "archive").write_bytes(content)
    with path.open("rb") as file:
        try:
            start, dtype = locate_values(file, Chunk((0, 0), (2, 3), "archive", 0, len(content)))
        except CorruptCheckpoint:
            assert edits
        else:
            assert start + 24 <= len(content) and dtype == "float32"
            assert edits or content[start : start + 24] == zipfile.ZipFile(archive).read("archive/data/0")


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 4), max_size=4))
def test_tiling_agrees_with_counting(boxes):
    counts = np.zeros((4, 4), int)
    for row, column, rows, columns in boxes:
        counts[row : row + rows, column : column + columns] += 1
    chunks = [Chunk(box[:2], box[2:], "file", 0, 0) for box in boxes]
    expected = (counts[:2, :2] == 1).all() and counts.sum() == 4
    assert StoredTensor((2, 2), chunks).is_tiled() == expected
    assert not StoredTensor((2,), [Chunk((0,), (1,), "file", 0, 0)] * 2).is_tiled()
