"""The token-wise work before softmax attention: the projections, the QK norms and the rotation."""

from typing import cast

import torch
from torch import Tensor

from ..ops.linears import Ops
from ..ops.rotary import rotate
from ..spec import Layer, Norm, Weights
from .mixing import project
from .softmax import SoftmaxAttention


def queries_keys_values(
    tokens: list[Tensor],
    weights: Weights,
    layer: Layer,
    ops: Ops,
    last_ops: Ops,
    parts: tuple[int, ...] = (1, 1, 1),
    is_compressed: bool = False,
) -> list[Tensor]:
    """Returns each as [parts × tokens, heads of a part, width], ready for the all-to-all.

    `tokens` has the stream, then `qk_mean_squares` if `weights` have only some heads, then any rotary tables.
    """
    mixer, own = cast(SoftmaxAttention, layer.mixer), weights[layer.mixer.name]
    q, k, v = project(tokens, weights, layer, ops, last_ops, is_compressed)
    if mixer.qk_norm is not None and mixer.qk_norm_spans_heads:
        is_given = len(tokens) == (2 if mixer.rope is None else 4)
        squares = tokens[1] if is_given else _mean_squares(q, k, mixer, ops)
        q = _normed_by(q, squares[:, 0], own["q_norm"], mixer.qk_norm)
        k = _normed_by(k, squares[:, 1], own["k_norm"], mixer.qk_norm)
    elif mixer.qk_norm is not None:
        q, k = mixer.qk_norm(q, own["q_norm"], ops), mixer.qk_norm(k, own["k_norm"], ops)
    if mixer.scale is not None and mixer.scale != mixer.qk_dim**-0.5:  # The kernels divide by that root.
        q = q * (mixer.scale * mixer.qk_dim**0.5)
    q, k, v = (x.unflatten(1, (count, -1)).transpose(0, 1) for x, count in zip((q, k, v), parts, strict=True))
    q, k = (_copy(x) if mixer.rope is None else rotate(x, tokens[-2], tokens[-1]) for x in (q, k))
    return [x.flatten(0, 1) for x in (q, k, _copy(v))]


def qk_mean_squares(tokens: list[Tensor], weights: Weights, layer: Layer, ops: Ops, last_ops: Ops) -> list[Tensor]:
    q, k, _ = project(tokens, weights, layer, ops, last_ops)
    return [_mean_squares(q, k, cast(SoftmaxAttention, layer.mixer), ops)]


def _mean_squares(q: Tensor, k: Tensor, mixer: SoftmaxAttention, ops: Ops) -> Tensor:
    """Returns [tokens, 2] in fp32, over all heads of Q and of K. A KV head counts on its first query head's rank."""
    first_head = -(-ops.tp.rank * mixer.num_heads // ops.tp.size)
    counted = k[:, 1:] if first_head % (mixer.num_heads // mixer.kv_heads) else k
    lengths = (torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.float32) for x in (q, counted))  # It saves no copy.
    q_share, k_share = (length.square() / mixer.head_dim for length in lengths)
    return ops.sum_over_tp(torch.stack([q_share / mixer.num_heads, k_share / mixer.kv_heads], dim=1))


def _normed_by(x: Tensor, mean_square: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    scale = weight.view(x.shape[1:]).float() + norm.unit_offset
    return (x * (mean_square + norm.eps).rsqrt()[:, None, None] * scale).to(x.dtype)


def _copy(x: Tensor) -> Tensor:
    """Saving a view would keep the whole joined projection alive."""
    return x.clone(memory_format=torch.contiguous_format)
