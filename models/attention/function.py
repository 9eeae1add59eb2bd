"""Exchange, ring and kernel as one differentiable function."""

from typing import Any

import torch
from torch import Tensor

from ...parallel_state.manager import Group
from .heads import Heads
from .kernels import Kernel
from .masks import RingPlan
from .ring import RingAttention
from .ulysses import Exchange


class Attention:
    """Causal attention for a set of heads whose tokens are spread over sp and the ring."""

    def __init__(self, heads: Heads, kernel: Kernel, sp: Group, ring: Group, ring_mode: str = "p2p") -> None:
        self.heads = heads
        self.exchange = Exchange(heads, sp)
        self.ring = RingAttention(self.exchange.own, kernel, ring, ring_mode)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: RingPlan) -> Tensor:
        """[this rank's tokens, heads, head_size], in and out."""
        return _Attend.apply(q, k, v, self, plan)  # pyright: ignore[reportReturnType]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, attention: Attention, plan: RingPlan) -> Tensor:
        q, k, v = attention.exchange.to_heads([q], [k, v]).wait()
        out, lse = attention.ring.forward(q, k, v, plan)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.attention, ctx.plan = attention, plan
        return attention.exchange.to_tokens([out], []).wait()[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        attention: Attention = ctx.attention
        (grad,) = attention.exchange.to_heads([grads[0].contiguous()], []).wait()
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = attention.ring.backward(grad, q, k, v, out, lse, ctx.plan)
        return *attention.exchange.to_tokens([dq], [dk, dv]).wait(), None, None
