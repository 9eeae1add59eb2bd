"""Attention as the textbook has it, in float64 and with the whole mask."""

import torch


def visible(bounds, window):
    document = torch.repeat_interleave(torch.tensor(bounds).diff())
    behind = torch.arange(bounds[-1])[:, None] - torch.arange(bounds[-1])
    return (document[:, None] == document) & (behind >= 0) & (behind < (window or bounds[-1]))


def dense_attention(q, k, v, grad, seen):
    """The output, then the gradients of q, k and v."""
    leaves = q, k, v = [x.detach().double().requires_grad_() for x in (q, k, v)]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    out = torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen.to(q.device), -torch.inf).softmax(-1), v)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.double())]


def random_qkv_and_grad(queries, keys, heads, kv_heads, head_size, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = [(queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)]
    return [torch.randn(*shape, head_size, generator=generator).to(device, dtype) for shape in shapes]


def seen_by(mask):
    """What the docstring of `Mask` promises."""
    seen = torch.zeros(mask.query_bounds[-1], mask.key_bounds[-1], dtype=torch.bool)
    for i in range(len(mask.query_bounds) - 1):
        (q0, q1), (k0, k1) = mask.query_bounds[i : i + 2], mask.key_bounds[i : i + 2]
        behind = torch.arange(q0, q1)[:, None] + (k1 - q1) - torch.arange(k0, k1)
        seen[q0:q1, k0:k1] = ((behind >= 0) | (not mask.causal)) & (
            behind <= (k1 if mask.reach is None else mask.reach)
        )
    return seen
