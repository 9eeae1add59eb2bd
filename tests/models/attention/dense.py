"""Attention as the textbook has it, in float64 and with the whole mask."""

import torch


def visible(cu_seqlens, window):
    document = torch.repeat_interleave(torch.tensor(cu_seqlens).diff())
    behind = torch.arange(cu_seqlens[-1])[:, None] - torch.arange(cu_seqlens[-1])
    return (document[:, None] == document) & (behind >= 0) & (behind < (window or cu_seqlens[-1]))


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
    seen = torch.zeros(mask.cu_seqlens_q[-1], mask.cu_seqlens_k[-1], dtype=torch.bool)
    for i in range(len(mask.cu_seqlens_q) - 1):
        (q0, q1), (k0, k1) = mask.cu_seqlens_q[i : i + 2], mask.cu_seqlens_k[i : i + 2]
        behind = torch.arange(q0, q1)[:, None] + (k1 - q1) - torch.arange(k0, k1)
        seen[q0:q1, k0:k1] = ((behind >= 0) | (not mask.causal)) & (
            behind <= (k1 if mask.window_left is None else mask.window_left)
        )
    return seen
