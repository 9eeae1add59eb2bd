"""In float64, a group of linear heads equals the recurrence written out token by token, on any placement."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ithaca.models.attention.function import mix_in_groups
from ithaca.models.attention.placement import Costs, Placement
from ithaca.models.delta.convolution import Convolving
from ithaca.models.delta.group import DeltaGroup
from ithaca.models.delta.kernels import Chunked
from ithaca.models.delta.runs import runs_of
from ithaca.models.mixers.gated_delta import GatedDelta
from ithaca.models.spec import Norm
from ithaca.parallel_state.layout import Layout, ring_share
from ithaca.parallel_state.manager import ProcessGroupManager
from tests.oracle import relative_error
from tests.ranks import run_ranks

MIXER = GatedDelta(num_heads=3, head_dim=10, key_dim=6, values_per_key=2, norm=Norm(1e-6))
QUADRATIC = Costs(token=1, attention=lambda length: length**2)
# The longest spans several of the kernel's spans, and all span several of the convolution's tiles.
DOCUMENTS = [[720], [90, 1, 89, 2, 177, 361], [300, 250, 100, 40, 20, 7, 3], [180] * 4]


def problem(tokens):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, 3, 22), (tokens, 3, 4), (3, 22, 4), (3, 2), (3, 2), (tokens, 3, 10)
    qkv, ba, taps, a_log, dt_bias, grad = (torch.randn(each, generator=generator).double() for each in shapes)
    return [qkv, ba, taps, a_log + torch.tensor([[-6], [-2], [3]]), dt_bias], grad


def token_by_token(qkv, ba, taps, a_log, dt_bias):
    x = F.conv1d(F.pad(qkv.flatten(1).T, (3, 0)), taps.view(-1, 1, 4), groups=66).T.view(qkv.shape)
    q, k, v = F.silu(x).split([6, 6, 10], dim=2)
    q, k = ((y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt())[:, :, None, :, None] for y in (q, k))
    beta, decay = ba[..., :2].sigmoid(), (-a_log.exp() * F.softplus(ba[..., 2:] + dt_bias)).exp()
    state, outputs = qkv.new_zeros(3, 2, 6, 5), []
    for query, key, value, rate, kept in zip(q, k, v.view(-1, 3, 2, 1, 5), beta, decay, strict=True):
        state = state * kept[..., None, None]
        state = state + rate[..., None, None] * key * (value - key.mT @ state)
        outputs.append((query.mT @ state).flatten(1) / 6**0.5)
    return torch.stack(outputs)


def on_a_rank(layout, dtype, documents=DOCUMENTS):
    groups, results = ProcessGroupManager(layout, torch.device("cpu")), []
    group = DeltaGroup(MIXER.heads, MIXER, Chunked(), groups.sp, groups.ring, Convolving(False, tile_values=71 * 22))
    for lengths in documents:
        cu_seqlens, rank = [0, *accumulate(lengths)], (groups.ring.rank, groups.sp.rank)
        for placement in Placement.in_order(cu_seqlens, layout), Placement.by_document(cu_seqlens, layout, QUADRATIC):
            (tensors, grad), places = problem(cu_seqlens[-1]), placement.places(*rank)
            leaves = [x.to(dtype).requires_grad_() for x in tensors]
            inputs, weights = [x[places] for x in leaves[:2]], leaves[2:]
            out = mix_in_groups([group], lambda _, x=inputs: x, placement.routes(*rank, None), lambda _, x=weights: x)
            whole = torch.zeros_like(grad).index_copy(0, torch.from_numpy(places), out.detach().double())
            results.append([whole, *torch.autograd.grad(out, leaves, grad[places].to(dtype))])
    return results


def errors(layout, dtype, documents=DOCUMENTS):
    by_rank, found = run_ranks(layout.world_size, on_a_rank, layout, dtype, documents), []
    for i, lengths in enumerate(documents):
        tensors, grad = problem(sum(lengths))
        qkv, ba, *weights = leaves = [x.to(dtype).double().requires_grad_() for x in tensors]
        out = torch.cat(
            [token_by_token(*each, *weights) for each in zip(qkv.split(lengths), ba.split(lengths), strict=True)]
        )
        expected = out, *torch.autograd.grad(out, leaves, grad)
        for placed in 2 * i, 2 * i + 1:
            sums = (sum(x.double() for x in terms) for terms in zip(*(own[placed] for own in by_rank), strict=True))
            found.append(list(map(relative_error, sums, expected)))
    return np.array(found)


@pytest.mark.parametrize("layout", [Layout(), Layout(ring=2, sp=2), Layout(ring=4), Layout(sp=4)], ids=str)
def test_it_is_the_recurrence(layout):
    assert errors(layout, torch.float64).max() < 1e-11


def test_the_error_in_bf16_does_not_grow_with_the_ring():
    one, *others = (errors(Layout(ring=ring), torch.bfloat16, DOCUMENTS[:1])[0] for ring in (1, 2, 8))
    assert one.max() < 0.02 and (np.array(others) <= 2 * one).all()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 5), st.booleans())
def test_runs_cover_a_rank_and_find_what_came_before(lengths, ring, by_document):
    cu_seqlens = [0, *accumulate([*lengths, 2 * ring - sum(lengths) % (2 * ring)])]
    shares = [ring_share(cu_seqlens[-1], ring, rank) for rank in range(ring)]
    if by_document:
        shares = Placement.by_document(cu_seqlens, Layout(ring=ring), QUADRATIC).routes(0, 0, None)[-1].plan.shares
        if len(shares) < ring or ring == 1:
            return
    positions = [place - start for start, stop in pairwise(cu_seqlens) for place in range(start, stop)]
    handed, wanted = {}, []
    for rank, share in enumerate(shares):
        (runs, slots), places = runs_of(cu_seqlens, shares, rank), [place for chunk in share for place in chunk]
        slot = iter(range(rank * slots, (rank + 1) * slots))
        for run in runs:
            own, places = places[: run.cu_seqlens[-1]], places[run.cu_seqlens[-1] :]
            counted = [run.first_position + i for a, b in pairwise(run.cu_seqlens) for i in range(b - a)]
            assert [positions[place] for place in own] == counted
            assert [x for each in run.earlier for x in each.tokens] == list(range(own[0] - counted[0], own[0]))
            if run.hands_over:
                handed[next(slot)] = range(own[0], own[-1] + 1)
            wanted += run.earlier
        assert not places
    assert dict(wanted) == handed
