"""Format 1 and Megatron's checkpoints hold pickles, which are read as data and never run."""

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
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.checkpoint.dcp.chunks import Chunk, StoredTensor, locate_values
from ithaca.engine.checkpoint.dcp.pickles import read_pickle
from ithaca.engine.checkpoint.files import CorruptCheckpoint
from ithaca.parallel_state.errors import Refusal
from tests.engine.runs import stored as load_all

from .helpers import HARMS, flip, reseal

FILES = ["__1_0.distcp", ".metadata", "manifest.json", "index.jsonl", "state.json", "config.yaml"]


@pytest.fixture
def stored(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "format_1/run", tmp_path / "run")
    return run / "checkpoints/step-000004"


class Payload:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return os.mkdir, (str(self.witness),)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_named(stored, name, harm):
    HARMS[harm](stored / name)
    with pytest.raises(Refusal, match=f"no checkpoint .* is good.*step-000004/{name}"):
        open_checkpoint(stored.parent)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_it_reads_as_stock_torch_reads_it_and_never_with_a_changed_value(stored):
    tensors = load_all(stored)[0]
    dcp.load(expected := {key: torch.zeros_like(x) for key, x in tensors.items()}, checkpoint_id=stored, no_dist=True)
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    path = stored / "__0_0.distcp"
    flip(path, path.read_bytes().index(tensors["weights/model.embed_tokens.weight"][0].numpy().tobytes()))
    with pytest.raises(CorruptCheckpoint, match=r"__0_0\.distcp does not match its checksum"):
        load_all(stored)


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
def test_forged_metadata_is_named_and_never_run(stored, tmp_path, forgery):
    (stored / ".metadata").write_bytes(FORGERIES[forgery](stored, tmp_path / "ran"))
    reseal(stored)
    with pytest.raises(CorruptCheckpoint, match=r"step-000004/\.metadata"):
        open_checkpoint(stored)
    with pytest.raises(Refusal, match=r"no checkpoint .* is good.*step-000004/\.metadata"):
        open_checkpoint(stored.parent)
    assert not (tmp_path / "ran").exists()


def test_a_forged_shard_is_named_and_never_run(stored, tmp_path):
    _, _, file, start, length, _ = json.loads((stored / "index.jsonl").read_text().splitlines()[0])[0]
    torch.save(Payload(tmp_path / "ran"), archive := io.BytesIO())
    with (stored / file).open("r+b") as shard:
        shard.seek(start)
        shard.write(archive.getvalue().ljust(length, b"\0")[:length])
    reseal(stored)
    with pytest.raises(CorruptCheckpoint, match=f"{file} .* would run posix.mkdir"):
        load_all(stored)
    with pytest.raises(Refusal, match=f"no checkpoint .* is good.*{file}"):
        open_checkpoint(stored.parent)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("index.jsonl", '"__0_0', '"../step-000002/__0_0'), ("index.jsonl", "],[", "],[3000000")],
)
def test_a_forged_index_is_named(stored, name, old, new):
    path = stored / name
    path.write_text(path.read_text().replace(old, new, 1))
    reseal(path.parent)
    with pytest.raises(Refusal, match="has an invalid entry"):
        open_checkpoint(path.parent)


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
