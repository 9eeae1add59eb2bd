"""The index and the ranks' shares: any boxes, read back against plain slicing; and what a rank's work grows with."""

import math
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.checkpoints_at_scale import SimulatedJob, job_of, resume, simulate
from ithaca.engine.checkpoint import Record, division, open_checkpoint, shard_files, stacked
from ithaca.engine.checkpoint.boxes import covering_runs
from ithaca.engine.checkpoint.contents import Contents
from ithaca.engine.checkpoint.division import offer_of, parts_of, share_out
from ithaca.engine.checkpoint.files import CorruptCheckpoint
from ithaca.engine.checkpoint.shard_files import ShardFile
from ithaca.engine.checkpoint.staging import holdings_of
from ithaca.engine.checkpoint.writer import Snapshot, describe
from ithaca.engine.config.load import load_config
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.parallel_state.pieces import Piece
from tests.oracle import rank_job
from tests.ranks import run_ranks

from .helpers import config_for, flip, save_steps
from .helpers import resume as resume_run

RANKS = 5
SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple)


def slices(box):
    return tuple(slice(span.start, span.stop) for span in box)


@st.composite
def boxes_in(draw, whole):
    edges = [sorted(draw(st.lists(st.integers(s.start, s.stop), min_size=2, max_size=2, unique=True))) for s in whole]
    return tuple(range(*each) for each in edges)


@st.composite
def tilings(draw, box, most):
    axes = [axis for axis, span in enumerate(box) if len(span) > 1]
    if most == 1 or not axes or not draw(st.integers(0, 4)):
        return [box]
    axis = draw(st.sampled_from(axes))
    cut, left = draw(st.integers(1, len(box[axis]) - 1)), draw(st.integers(1, most - 1))
    halves = [(*box[:axis], span, *box[axis + 1 :]) for span in (box[axis][:cut], box[axis][cut:])]
    return draw(tilings(halves[0], left)) + draw(tilings(halves[1], most - left))


@st.composite
def jobs(draw):
    """Each rank's holdings. Tensors of one shape may be cut alike, and a box may be held by several ranks, or not."""
    ranks, shapes = [{} for _ in range(RANKS)], {}
    for kind in range(draw(st.integers(1, 3))):
        shape = draw(SHAPES)
        boxes = draw(tilings(tuple(map(range, shape)), RANKS))
        owners = draw(st.permutations(range(RANKS)))
        for number in range(draw(st.integers(1, 4))):
            shapes[key := f"{kind}/{number}"] = shape
            for place, rank in enumerate(owners):
                if place < len(boxes) or draw(st.booleans()):
                    ranks[rank][key] = shape, boxes[place % len(boxes)]
    return ranks, shapes


def save(folder, ranks, tensors):
    offers, key_sets = zip(*map(offer_of, ranks), strict=True)
    index, by_rank = share_out(offers, {digest: keys for own in key_sets for digest, keys in own.items()})
    for rank, chunks in enumerate(by_rank):
        parts = parts_of(chunks, [stack.keys for stack in index.stacks])
        assert all(set(a) <= set(b) for key, box in parts for a, b in zip(box, ranks[rank][key][1], strict=True))
        if values := [tensors[key][slices(box)].numpy().ravel() for key, box in parts]:
            raw = np.concatenate(values).view(np.uint8)
            ShardFile.of(folder, "0", rank, len(raw)).write(raw, lambda: None)
    snapshot = Snapshot(1, np.empty(0), index, Record.of(config_for("run"), {}))
    describe(folder, "0", snapshot, len(ranks), lambda: None, lambda: None)
    return index


@settings(max_examples=60)
@given(jobs(), st.data())
def test_any_boxes_load_as_slicing_gives_them_and_each_byte_is_verified_once(job, data):
    ranks, shapes = job
    tensors = {key: torch.rand(shape) for key, shape in shapes.items()}
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.multiple(shard_files, BLOCK_BYTES=16, _PAGE=3, _WRITTEN_BLOCKS=2),
        mock.patch.multiple(stacked, BLOCK_BYTES=16, REQUEST_BLOCKS=4),
        mock.patch.object(division, "LEAST_VALUES", 2),
        mock.patch("os.fsync"),
    ):
        index = save(folder := Path(name), ranks, tensors)
        assert sum(index.shard_bytes.values()) == sum(tensor.nbytes for tensor in tensors.values())
        alike = {shape: data.draw(boxes_in(map(range, shape))) for shape in sorted(set(shapes.values()))}
        wanted = {key: alike[shape] for key, shape in shapes.items() if data.draw(st.integers(0, 3))}
        pieces = {
            key: Piece(torch.full([*map(len, box)], math.nan), tuple(span.start for span in box), shapes[key])
            for key, box in wanted.items()
        }
        open_checkpoint(folder).load(pieces)
        assert all(torch.equal(piece.data, tensors[key][piece.slices]) for key, piece in pieces.items())

        path, shares, failed = (
            data.draw(st.sampled_from(sorted(folder.glob("shard-*")))),
            data.draw(st.integers(1, 7)),
            0,
        )
        flip(path, data.draw(st.integers(0, path.stat().st_size - 1)))
        for share in range(shares):
            try:
                Contents.of(folder).verify(share, shares)
            except CorruptCheckpoint:
                failed += 1
        assert failed == 1


@given(SHAPES, st.integers(1, 8), st.integers(1, 20), st.data())
def test_runs_are_contiguous_bounded_and_cover_what_is_wanted_once(shape, least, most, data):
    stored = tuple(range(3, 3 + size) for size in shape)
    wanted, places = data.draw(boxes_in(stored)), np.full([3 + size for size in shape], -1)
    places[slices(stored)], seen = np.arange(math.prod(shape)).reshape(shape), np.zeros_like(places)
    for first, box in covering_runs(stored, wanted, least, most):
        assert (own := places[slices(box)].ravel().tolist()) == [*range(first, first + len(own))] and len(own) <= most
        seen[slices(box)] += 1
    assert seen.max() == 1 == seen[slices(wanted)].min()


def test_replicas_write_even_shares_but_no_crumbs():
    shapes = {"large": (2**14, 2**12), "small": (64, 64)}
    offer, key_sets = offer_of({key: (shape, tuple(map(range, shape))) for key, shape in shapes.items()})
    index, _ = share_out([offer] * 16, key_sets)
    assert len(index) == 17 and max(index.shard_bytes.values()) < 1.01 * min(index.shard_bytes.values())


def _holdings(config):
    job = rank_job(config)
    return holdings_of(Trainer(config, start_runtime(config, job), job.beat).state_pieces())


def test_the_simulated_ranks_hold_and_offer_what_real_ones_do():
    layout = ["parallel.pp=2", "parallel.tp=2", "parallel.ep=2", "model.tie_word_embeddings=false", "train.device=cpu"]
    job = SimulatedJob(load_config("tiny-moe", layout), 8)
    real = run_ranks(8, _holdings, job.config)
    assert real == [*map(job.holdings, range(8))]

    def spelled(offer, key_sets):
        return sorted((key_sets[digest], offset, size) for digest, offset, size in offer)

    offers, key_sets = job.offers()
    assert [spelled(offer, key_sets) for offer in offers] == [spelled(*offer_of(each)) for each in real]


def test_neither_the_index_nor_what_rank_0_hears_grows_with_the_layers(tmp_path):
    found = []
    for layers in 4, 64:
        job = job_of("llama3.1-70b", "tp=8", 256, f"model.num_hidden_layers={layers}")
        (folder := tmp_path / str(layers)).mkdir()
        simulate(job, job_of("llama3.1-70b", "pp=4 tp=8", 256, f"model.num_hidden_layers={layers}"), folder)
        found.append((Contents.of(folder).manifest.chunks, sum(map(len, job.offers()[0]))))
        assert resume(job, 77, folder)[1] < 1 + 2 / stacked.REQUEST_BLOCKS  # its own, and a block at each end
    assert found[0] == found[1] and found[0][0] < 256 * 10


def _save_and_resume(run):
    save_steps(run, [1], {"tp": 2})
    dist.barrier()
    return resume_run(run)[0]


def test_ranks_that_connect_only_when_they_talk_save_and_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_GLOO_LAZY_INIT", "1")  # as in a large job
    assert run_ranks(4, _save_and_resume, tmp_path) == [1] * 4
