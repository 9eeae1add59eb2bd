"""The two token-wise halves of a block, before and after attention. They are pure functions, and what gets compiled.

`x` is [tokens / tp, hidden]; Q, K, V and attention's output are [tokens, this tp rank's heads, head_size]. With
`gradient_only`, the caller wants the backward pass and not the result, so a last matmul can be left out.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel_state.layout import within
from .attention.heads import Heads, features
from .layers import Arithmetic, Linear
from .ops.rope import rotate


class BeforeWeights(NamedTuple):
    norm: Tensor
    q: Linear
    k: Linear
    v: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None

    def for_heads(self, part: Heads, whole: Heads, size: int) -> "BeforeWeights":
        """Views of the rows that produce `part`, if these weights produce `whole`."""
        query = within(features(part.query, size), features(whole.query, size))
        kv = within(features(part.kv, size), features(whole.kv, size))
        return self._replace(q=self.q.outputs(query), k=self.k.outputs(kv), v=self.v.outputs(kv))


class AfterWeights(NamedTuple):
    o: Linear
    norm: Tensor
    gate: Linear
    up: Linear
    down: Linear


def before_attention(
    tokens: list[Tensor], weights: BeforeWeights, gradient_only: bool = False, *, ops: Arithmetic
) -> list[Tensor]:
    """`x` and the rotary tables -> Q, K and V."""
    x, cos, sin = tokens
    normed = ops.norm(x, weights.norm)
    skip = gradient_only and weights.q_norm is None  # the gradient of a norm needs its input
    projected = ops.column(normed, [weights.q, weights.k, weights.v], skip)
    q, k, v = (y.unflatten(1, (-1, 2 * cos.shape[-1])) for y in projected)
    if weights.q_norm is not None and weights.k_norm is not None:
        q, k = ops.norm(q, weights.q_norm), ops.norm(k, weights.k_norm)
    # V is copied out, or saving it would keep the whole joined projection alive.
    return [rotate(q, cos, sin), rotate(k, cos, sin), v.clone(memory_format=torch.contiguous_format)]


def after_attention(
    tokens: list[Tensor], weights: AfterWeights, gradient_only: bool = False, *, ops: Arithmetic
) -> list[Tensor]:
    """`x` and attention's output for each group of heads -> the block's output."""
    x, *attended = tokens
    heads = attended[0] if len(attended) == 1 else torch.cat(attended, dim=1)
    x = x + ops.row(heads.flatten(1), weights.o)
    gate, up = ops.column(ops.norm(x, weights.norm), [weights.gate, weights.up])
    return [x + ops.row(F.silu(gate) * up, weights.down, gradient_only)]
