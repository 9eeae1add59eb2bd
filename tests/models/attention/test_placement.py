from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.plan.spreading import placement_costs
from ithaca.models.attention.heads import Heads
from ithaca.models.attention.placement import Costs, Placement
from ithaca.parallel_state.layout import Layout, padded_length, token_share
from tests.models.attention.dense import seen_by, visible

LLAMA = placement_costs(config_from_dict({"extends": "llama3.1-8b"}))
HEADS = Heads(range(32), 4)


def attended_tokens(placement, ring_rank, sp_rank, window):
    """Each of a rank's routes, with the places of the tokens that its all-to-all would bring."""
    for i, route in enumerate(placement.routes(ring_rank, sp_rank, window)):
        theirs = [placement.routes(ring_rank, peer, window)[i] for peer in route.ranks]
        assert [(each.ranks, each.counts) for each in theirs] == [(route.ranks, route.counts)] * len(theirs)
        parts = [placement.places(ring_rank, peer)[each.rows] for peer, each in zip(route.ranks, theirs, strict=True)]
        assert list(map(len, parts)) == route.counts
        yield route, torch.from_numpy(np.concatenate(parts))


@settings(max_examples=80)
@given(
    st.lists(st.integers(1, 6) | st.integers(1, 60), min_size=1, max_size=12),
    st.builds(Layout, sp=st.sampled_from([1, 2, 3, 4, 6]), ring=st.integers(1, 4)),
    st.none() | st.integers(1, 30),
    st.sampled_from([1, 30, 1000]),
)
def test_every_head_sees_each_visible_pair_once(lengths, layout, window, token_cost):
    length = padded_length(sum(lengths), layout)
    cu_seqlens = sorted({0, *accumulate(lengths), length})
    placement = Placement.by_document(cu_seqlens, layout, Costs(token_cost, lambda n: n * (n + 1) / 2))
    ranks = [(ring, sp) for ring in range(layout.ring) for sp in range(layout.sp)]
    places = np.stack([placement.places(*rank) for rank in ranks])  # It takes only equal lengths.
    assert sorted(places.flat) == [*range(length)]

    routes = {rank: list(attended_tokens(placement, *rank, window)) for rank in ranks}
    covered = torch.zeros(12, length, length, dtype=torch.int64)
    for (_, sp_rank), own in routes.items():
        # A layer saves Q, K, V and the output as it attends them, and the output again if that has travelled.
        saved = sum(len(tokens) / len(route.ranks) * (4 - route.stays) for route, tokens in own)
        assert saved <= 4 * places.shape[1] + 1e-6
        for route, tokens in own:
            heads = covered.chunk(len(route.ranks))[route.ranks.index(sp_rank)]
            for source, blocks in enumerate(route.plan.blocks if len(tokens) else []):
                keys = routes[source, sp_rank][-1][1] if route.plan.ring_size > 1 else tokens
                for block in blocks:
                    heads[:, tokens[block.queries, None], keys[block.keys]] += seen_by(block.mask)
    assert (covered == visible(cu_seqlens, window)).all()


def test_one_document_lies_as_it_does_without_a_placement():
    layout = Layout(ring=3, sp=4)
    placement = Placement.by_document([0, 96], layout, LLAMA)
    for ring, sp in np.ndindex(3, 4):
        assert placement.places(ring, sp).tolist() == [i for span in token_share(96, layout, ring, sp) for i in span]
        assert [route.ranks for route in placement.routes(ring, sp, None)] == [range(4)]
    assert placement.outcome(LLAMA, HEADS) == pytest.approx((1, 1, 1))


def test_a_few_short_documents_beside_a_long_one_make_no_second_route():
    for layout, rest in (Layout(sp=8), 4000), (Layout(sp=2, ring=4), 100):
        assert len(Placement.by_document([0, 2**17 - rest, 2**17], layout, LLAMA).routes(0, 0, None)) == 1


def skewed_samples(length, count):
    """Windows over documents of log-normal length, with a median of 400 tokens and a mean of about 2,000."""
    ends = np.cumsum(2 + np.random.default_rng(0).lognormal(6, 1.8, count * length // 500).astype(np.int64))
    for start in range(0, count * length, length):
        yield [0, *(ends[(start < ends) & (ends < start + length)] - start).tolist(), length]


def counted_by_token(cu_seqlens, layout):
    """The heads that leave each rank, as a share of the plain exchange's, and each rank's FLOPs, for Llama 3.1 8B."""
    placement, sent = Placement.by_document(cu_seqlens, layout, LLAMA), 0
    keys = np.arange(cu_seqlens[-1]) - np.repeat(cu_seqlens[:-1], np.diff(cu_seqlens)) + 1
    flops = np.full((layout.ring, layout.sp), 6 * 7.5e9 * cu_seqlens[-1] / layout.size("ring", "sp"))
    for ring, sp in np.ndindex(flops.shape):
        places = placement.places(ring, sp)
        for rows, ranks, *_ in placement.routes(ring, sp, None):
            sent += len(places[rows]) * (1 - 1 / len(ranks))
            flops[ring, ranks] += 12 * 32 * 4096 * float(keys[places[rows]].sum()) / len(ranks)
    return sent / max(1, cu_seqlens[-1] * (1 - 1 / layout.sp)), flops.max() / flops.mean()


@pytest.mark.parametrize("layout", [Layout(sp=8), Layout(ring=4, sp=2)], ids=str)
def test_the_outcome_is_what_a_count_of_the_tokens_gives(layout):
    for cu_seqlens in skewed_samples(2**17, 6):
        told = Placement.by_document(cu_seqlens, layout, LLAMA).outcome(LLAMA, HEADS)
        assert (told.all_to_all, told.imbalance) == pytest.approx(counted_by_token(cu_seqlens, layout), rel=1e-3)
        assert told.imbalance <= 1.05


def test_a_skewed_corpus_at_128k_and_sp8_is_exchanged_little_and_shared_evenly():
    placements = (Placement.by_document(each, Layout(sp=8), LLAMA) for each in skewed_samples(2**17, 1000))
    sent, _, imbalance = np.array([placement.outcome(LLAMA, HEADS) for placement in placements]).T
    assert sent.mean() <= 0.4 and imbalance.max() <= 1.05
