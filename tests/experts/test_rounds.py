"""The arithmetic of sharing out experts, their shards and the rounds of their exchange."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ithaca.models.experts.exchange import count_by_chunk
from ithaca.models.experts.rounds import HEADROOM, Counts, Rounds
from ithaca.models.ffn.experts import Experts
from ithaca.models.ops import grouped
from ithaca.models.self_test import self_test_experts
from ithaca.parallel_state.layout import Layout, even_parts, shard_box

CPU = torch.device("cpu")


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(1, 40))
def test_shards_lie_end_to_end_and_cover_a_weight(shape, shards):
    whole = np.arange(math.prod(shape)).reshape(shape)
    boxes = [shard_box([range(size) for size in shape], shards, shard) for shard in range(shards)]
    parts = [whole[tuple(slice(span.start, span.stop) for span in box)].ravel() for box in boxes]
    assert np.concatenate(parts).tolist() == whole.ravel().tolist()
    assert all(not len(part) or part[0] == shard * len(parts[0]) for shard, part in enumerate(parts))


def test_ranks_that_outnumber_their_experts_still_share_them_evenly():
    boxes = [shard_box([range(16), range(1536), range(2048)], 64, shard) for shard in range(64)]
    assert {tuple(map(len, box)) for box in boxes} == {(1, 384, 2048)}


def test_experts_borrow_neighbouring_ranks_of_one_stage():
    layout = Layout.for_world(16, pp=2, tp=2, sp=2, ep=4)
    assert layout.ep_groups()[1:3] == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert layout.expert_shard_groups()[3:5] == [[3, 7], [8, 12]]


@st.composite
def routings(draw):
    count = draw(st.integers(1, 12))
    experts = Experts(count=count, top_k=draw(st.integers(1, count)), width=1)
    tokens = draw(st.integers(1, 200))
    rounds = Rounds(experts, draw(st.integers(1, count)), tokens, draw(st.integers(1, tokens)), False)
    rng, skew = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([0, 1, 100]))
    scores = rng.normal(size=(rounds.ep, tokens, count)) + skew * rng.normal(size=count)
    picks = scores.argsort(2)[..., : experts.top_k]
    picks[rng.random((rounds.ep, tokens)) < draw(st.sampled_from([0, 0.3]))] = count
    return rounds, picks


@given(routings())
def test_rounds_drop_no_token_and_keep_to_their_capacity(routing):
    rounds, picks = routing
    count, ep, shape = (
        rounds.experts.count,
        rounds.ep,
        (rounds.tile_tokens, rounds.chunk_tokens, rounds.chunks_in_a_tile),
    )
    tables = np.stack([count_by_chunk(torch.from_numpy(own).short(), count, ep, *shape) for own in picks])
    owned, cuts = even_parts(range(count), ep), set()
    for rank, own in enumerate(owned):
        counts = Counts(tables[..., :count].sum(0), tables[rank, :, count:], tables[:, :, count + rank].T)
        covered = []
        for tile, in_tile in enumerate(rounds.by_tile(counts, rank)):
            for round in in_tile:
                covered.append(tokens := range(tile * rounds.tile_tokens, rounds.tokens)[round.tokens])
                assert [*round.loads] == [(picks[:, tokens] == expert).sum() for expert in own]
                assert [*round.sent] == [np.isin(picks[rank, tokens], theirs).any(1).sum() for theirs in owned]
                assert [*round.received] == np.isin(picks[:, tokens], own).any(2).sum(1).tolist()
                assert sum(round.loads) <= rounds.capacity(rounds.round_tokens)
        assert [token for tokens in covered for token in tokens] == list(range(rounds.tokens))
        cuts.add(tuple(covered))
    assert len(cuts) == 1


def test_the_capacity_does_not_grow_with_ep():
    for ep in 8, 64:
        rounds = Rounds(Experts(count=128, top_k=8, width=1), ep, 131072, 16384, True)
        assert rounds.capacity(rounds.round_tokens) == HEADROOM * 8 * 8192


@pytest.mark.parametrize("fp8", ["off", "emulated"])
@pytest.mark.parametrize(
    ("dtype", "plays_gpu"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_the_grouped_matmuls_pass_their_self_test(fp8, dtype, plays_gpu):
    assert self_test_experts(fp8, CPU, dtype, plays_gpu) is None


def test_the_self_test_sees_a_group_that_is_off_by_one_row(monkeypatch):
    monkeypatch.setattr(grouped, "accumulate", lambda sizes: [0, 36, 38, 38, 188, 188])
    assert "is off by" in self_test_experts("off", CPU, torch.bfloat16, plays_gpu=True)


def test_a_rank_without_tokens_unpacks_no_experts_from_fp8():
    matrices = grouped.cast_matrices(torch.ones(2, 16, 32))._replace(scale=None)
    assert grouped.Groups([0, 0], CPU).multiply_fp8(torch.ones(0, 32), matrices, "torchao").shape == (0, 16)


@pytest.mark.parametrize("onednn", [False, True])
def test_a_cpu_multiplies_long_groups_in_blocks(onednn, monkeypatch):
    monkeypatch.setattr(grouped, "_HAS_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    sizes = [2100, 0, 64, 63]
    x, grad, weight = torch.randn(sum(sizes), 20), torch.randn(sum(sizes), 12), torch.randn(4, 12, 20)
    groups, total = grouped.Groups(sizes, CPU), torch.full_like(weight, torch.nan)
    groups.add_gradient(total, True, grad, x)
    parts = list(zip(x.split(sizes), grad.split(sizes), weight, strict=True))
    torch.testing.assert_close(groups.multiply(x, weight.mT), torch.cat([rows @ matrix.T for rows, _, matrix in parts]))
    torch.testing.assert_close(total, torch.stack([grads.T @ rows for rows, grads, _ in parts]), atol=1e-3, rtol=0)
