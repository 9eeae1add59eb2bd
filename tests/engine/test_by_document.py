"""Tokens that are placed by document give Transformers' results, whichever routes they take."""

from types import SimpleNamespace

import numpy as np
import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.plan.memory import memory_options, sp_overlap
from ithaca.engine.runtime.batches import Batcher
from ithaca.parallel_state.manager import Group
from tests.engine.test_step import steps_that_must_not_recompile
from tests.oracle import assert_matches, make_config, make_sample
from tests.ranks import run_ranks

STARTS = [[25, 38, 47, 56, 59, 62], [*range(4, 64, 4)], [], [1, 2, 60]]
SECTIONS = {"data": {"seq_len": 64}, "train": {"steps": 1, "global_batch": 4, "micro_batch": 1}}


def skewed(config):
    return [make_sample(config, np.random.default_rng(i), starts) for i, starts in enumerate(STARTS)]


def widths(config):
    """For each micro-batch, over how many sp and ring ranks its tokens are spread."""
    layout, found = config.parallel.layout(config.parallel.sp * config.parallel.ring), [set() for _ in STARTS]
    for ring, sp in np.ndindex(layout.ring, layout.sp):
        groups = SimpleNamespace(
            layout=layout, index=lambda *_: 0, ring=Group(layout.ring, ring), sp=Group(layout.sp, sp), tp=Group()
        )
        for seen, batch in zip(found, Batcher(config, groups)(skewed(config), 0).micro_batches, strict=True):
            routes = next(iter(batch.routes.values()))
            seen |= {(len(route.ranks), route.plan.ring_size) for route in routes if sum(route.counts)}
    return found


def test_the_samples_take_every_kind_of_route():
    assert widths(make_config(parallel={"sp": 4}, **SECTIONS))[:3] == [{(1, 1), (2, 1), (4, 1)}, {(1, 1)}, {(4, 1)}]
    mixed, short, long, _ = widths(make_config(parallel={"sp": 2, "ring": 2}, **SECTIONS))
    assert {(1, 1), (2, 2)} <= mixed and (short, long) == ({(1, 1)}, {(2, 2)})
    assert widths(make_config(parallel={"sp": 4, "by_document": False}, **SECTIONS)) == [{(4, 1)}] * 4


@pytest.mark.parametrize(
    ("parallel", "model", "memory"),
    [
        ({"sp": 4, "sp_overlap": 2}, {"num_key_value_heads": 2}, {"recompute_layers": 1, "tile_tokens": 6}),
        ({"sp": 4}, {"num_attention_heads": 3, "num_key_value_heads": 1}, {"mode": "smallest", "tile_tokens": 6}),
        (
            {"sp": 2, "ring": 2, "ring_mode": "all_gather"},
            {"sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"]},
            {"mode": "lean"},
        ),
        ({"sp": 2, "ring": 2, "by_document": False}, {}, {"recompute_layers": 1}),
    ],
    ids=["groups", "uneven heads", "ring and window", "in order"],
)
def test_the_result_is_the_same(parallel, model, memory):
    assert_matches(4, skewed, parallel=parallel, model=model, memory=memory, **SECTIONS)


@pytest.mark.parametrize(
    ("arguments", "device", "groups"),
    [
        ("qwen3-4b-128k", "cuda", 2),
        ("qwen3-4b-128k", "cpu", 1),
        ("qwen3-4b-128k data.seq_len=16K", "cuda", 1),
        ("qwen3-4b-128k parallel.sp=8", "cuda", 2),
        ("qwen3-4b-128k parallel.sp=8 parallel.ring=2", "cuda", 1),
        ("qwen3-4b-128k parallel.sp=2 parallel.tp=2", "cuda", 2),
        ("qwen3-4b-128k parallel.sp=2 parallel.tp=4", "cuda", 1),
        ("qwen3-4b-128k model.num_key_value_heads=1", "cuda", 1),
        ("qwen3-4b-128k parallel.sp=1 parallel.sp_overlap=1", "cuda", 1),
        ("qwen3-4b-128k parallel.sp_overlap=4", "cpu", 4),
    ],
)
def test_groups_overlap_by_default_where_they_hide_more_than_they_repeat(arguments, device, groups):
    source, *overrides = arguments.split()
    config = load_config(source, overrides)
    assert sp_overlap(config, device) == memory_options(config, "lean", device).head_groups == groups


@pytest.mark.slow
def test_other_documents_compile_nothing_more():
    config = make_config(parallel={"sp": 2}, memory={"recompute_layers": 1}, train={"compile": True})
    assert [breaks for _, breaks in run_ranks(2, steps_that_must_not_recompile, config)] == [0, 0]
