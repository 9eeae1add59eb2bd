"""Softmax attention for a group of heads whose tokens are spread over sp and the ring."""

from typing import cast

import torch
from torch import Tensor

from ...parallel_state.manager import Group
from .function import mix_in_groups
from .head_group import HeadGroup
from .heads import Heads
from .kernels import Kernel
from .masks import RingPlan
from .placement import Route
from .ring import RingAttention


class Attention(HeadGroup):
    """It keeps the log-sum-exp, and then its inputs and its weights."""

    query_like, kv_like, needs_output = 1, 2, True

    def __init__(self, heads: Heads, kernel: Kernel, sp: Group, ring: Group, ring_mode: str = "p2p") -> None:
        super().__init__(heads, sp, ring)
        self._kernel, self._ring_mode = kernel, ring_mode

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: RingPlan) -> Tensor:
        """Takes and returns tensors of [this rank's tokens, heads, head_size]. All the tokens take the widest route."""
        route = Route(slice(0, len(q)), range(self._sp.size), [len(q)] * self._sp.size, plan)
        return mix_in_groups([self], lambda _: [q, k, v], [route])

    def forward(self, route: Route, inputs: list[Tensor], weights: list[Tensor], keeps: bool) -> list[Tensor]:
        q, k, v = inputs
        out, lse = self._on(route, weights, []).forward(q, k, v, route.plan)
        if route.see_lse:
            route.see_lse(self._own_heads(route).query, lse)
        return [out, lse, *inputs, *weights]

    def backward(
        self, route: Route, grad: Tensor, out: Tensor | None, kept: list[Tensor], totals: list[Tensor]
    ) -> list[Tensor]:
        lse, q, k, v, *weights = kept
        return list(self._on(route, weights, totals).backward(grad, q, k, v, cast(Tensor, out), lse, route.plan))

    def _on(self, route: Route, weights: list[Tensor], totals: list[Tensor]) -> RingAttention:
        return RingAttention(self._own_heads(route), self._kernel, self._ring_of(route), self._ring_mode)


class SinkAttention(Attention):
    """A sink joins the softmax once, after the ring has merged its blocks, and so works with every kernel.

    To a kernel's backward pass it is just more keys, in another block.
    """

    def forward(self, route: Route, inputs: list[Tensor], weights: list[Tensor], keeps: bool) -> list[Tensor]:
        out, lse, *kept = super().forward(route, inputs, weights, keeps)
        sinks = weights[0][:, None].to(lse.dtype)
        return [out.mul_((lse - sinks).sigmoid().T[..., None]), torch.logaddexp(lse, sinks), *kept]

    def backward(
        self, route: Route, grad: Tensor, out: Tensor | None, kept: list[Tensor], totals: list[Tensor]
    ) -> list[Tensor]:
        lse, *_, sinks = kept
        products = (cast(Tensor, out) * grad).sum(2, dtype=lse.dtype).T
        totals[0] -= ((sinks[:, None] - lse).exp() * products).sum(1)
        return super().backward(route, grad, out, kept, totals)
