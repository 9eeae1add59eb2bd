import pytest
import torch

from ithaca.models.attention.heads import Heads
from ithaca.models.attention.kernels import CpuFlash
from ithaca.models.attention.masks import RingPlan
from ithaca.models.attention.softmax import Attention
from ithaca.models.attention.ulysses import AllToAll
from ithaca.parallel_state import Layout, ProcessGroupManager
from ithaca.parallel_state.layout import ring_share
from tests.models.attention.dense import dense_attention, random_qkv_and_grad, visible
from tests.oracle import relative_error
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def check_exchange():
    sp = ProcessGroupManager(Layout(sp=4), CPU).sp
    # Three rows of 8 tokens, in which each value spells its tensor, row, position, head and dimension.
    tensor, row, position, head, dimension = torch.meshgrid(*map(torch.arange, (3, 3, 8, 8, 2)), indexing="ij")
    q, k, v = (10000 * tensor + 1000 * row + 100 * position + 10 * head + dimension).float().flatten(1, 2)
    k, v, own = k[:, :2], v[:, :2], slice(6 * sp.rank, 6 * sp.rank + 6)
    exchange = AllToAll(Heads(range(8), 4), sp)

    by_heads = exchange.to_heads([q[own]], [k[own], v[own]]).wait()
    kv_head = slice(sp.rank // 2, sp.rank // 2 + 1)
    torch.testing.assert_close(
        by_heads, [q[:, 2 * sp.rank : 2 * sp.rank + 2], k[:, kv_head], v[:, kv_head]], atol=0, rtol=0
    )
    back = exchange.to_tokens(by_heads[:1], by_heads[1:]).wait()  # also the backward pass: two ranks read each KV head
    torch.testing.assert_close(back, [q[own], 2 * k[own], 2 * v[own]], atol=0, rtol=0)


def test_the_all_to_all_keeps_its_axes_straight():
    run_ranks(4, check_exchange)


def ring_results(inputs):
    results = {}
    for size in (1, 2, 4, 8):
        groups = ProcessGroupManager(Layout(ring=size, dp=8 // size), CPU)
        own = [i for part in ring_share(len(inputs[0]), size, groups.ring.rank) for i in part]
        for mode in ("p2p", "all_gather"):
            *qkv, grad = (x[own].requires_grad_() for x in inputs)
            attention = Attention(Heads(range(4), 2), CpuFlash(), groups.sp, groups.ring, mode)
            out = attention(*qkv, RingPlan([0, len(inputs[0])], None, size, groups.ring.rank))
            results[size, mode] = own, [out.detach(), *torch.autograd.grad(out, qkv, grad)]
    return results


def test_the_rings_error_in_bf16_does_not_grow_with_its_size():
    inputs = random_qkv_and_grad(256, 256, 4, 2, 16, torch.bfloat16)
    expected, by_rank = dense_attention(*inputs, visible([0, 256], None)), run_ranks(8, ring_results, inputs)
    errors = {}
    for key in by_rank[0]:
        wholes = [torch.zeros_like(x) for x in expected]
        for own, parts in (results[key] for results in by_rank):
            for whole, part in zip(wholes, parts, strict=True):
                whole[own] = part.double()
        errors[key] = torch.tensor([relative_error(*pair) for pair in zip(wholes, expected, strict=True)])
    print(errors)
    assert errors[1, "p2p"].max() == pytest.approx(0, abs=0.01)
    assert all((error <= 2 * errors[1, "p2p"]).all() for error in errors.values())
