import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.models.attention.heads import Heads
from ithaca.models.attention.masks import RingPlan
from ithaca.models.mixers.softmax import attended_pairs
from ithaca.parallel_state.layout import ring_share
from tests.models.attention.dense import seen_by, visible


@settings(max_examples=400)
@given(st.integers(1, 4), st.integers(1, 6), st.none() | st.integers(1, 30), st.data())
def test_a_rings_blocks_cover_each_visible_pair_once(ring, chunk, window, data):
    length = 2 * ring * chunk
    cu_seqlens = sorted({0, length} | data.draw(st.sets(st.integers(0, length), max_size=5)))
    places = [torch.tensor([i for part in ring_share(length, ring, rank) for i in part]) for rank in range(ring)]
    plans = [RingPlan(cu_seqlens, window, ring, rank) for rank in range(ring)]
    covered = torch.zeros(length, length, dtype=torch.int64)
    for rank, plan in enumerate(plans):
        for source, blocks in enumerate(plan.blocks):
            assert plan.wanted[source] == plans[source].offered[rank]
            for block in blocks:
                seen = seen_by(block.mask)
                assert seen.any(0).all() and seen.any(1).all(), "a block has a key or a query to spare"
                assert block.mask.window_left is None or len(block.queries) <= len(block.keys)
                covered[places[rank][block.queries, None], places[source][block.keys]] += seen
    assert torch.equal(covered, visible(cu_seqlens, window).long())
    assert covered.sum() == sum(attended_pairs(n, window) for n in torch.tensor(cu_seqlens).diff().tolist())


@given(st.integers(2, 8), st.integers(1, 4))
def test_the_zigzag_gives_every_rank_the_same_causal_work(ring, rows):
    cu_seqlens = [row * 4 * ring for row in range(rows + 1)]
    plans = [RingPlan(cu_seqlens, None, ring, rank) for rank in range(ring)]
    assert len({sum(seen_by(b.mask).sum().item() for blocks in p.blocks for b in blocks) for p in plans}) == 1


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 9), st.integers(1, 9))
def test_heads_are_dealt_out_once_and_keep_their_kv_head(kv_heads, per_kv, groups, ranks):
    whole = Heads(range(kv_heads * per_kv), per_kv)
    pairs, rounds = [], 0
    for group in whole.in_groups(groups, ranks):
        rounds += max(len(share.query) for share in group.over_ranks(ranks))
        for share in group.over_ranks(ranks):
            for query, kv in ((share.query[a], share.kv[b]) for a, b in share.uniform_runs()):
                pairs += [(head, kv[i // (len(query) // len(kv))]) for i, head in enumerate(query)]
    assert pairs == [(head, head // per_kv) for head in whole.query]
    assert rounds == -(-len(whole.query) // ranks), "grouping made a rank wait"


def test_groups_split_the_query_heads_of_one_kv_head():
    shares = [group.over_ranks(8)[0] for group in Heads(range(32), 4).in_groups(4, 8)]
    assert [(len(share.query), len(share.kv)) for share in shares] == [(1, 1)] * 4
