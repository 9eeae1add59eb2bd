"""A block that saves only its input, and perhaps attention's output, and works the rest out again when it is needed.

Both directions are written out, because the order in which tensors die is the whole point: one group of heads and one
tile of tokens are live at a time, and gradients overwrite what they replace.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..parallel_state.collectives import Pending
from ..parallel_state.torch_private import tree_map_only
from .attention.function import Attention
from .attention.heads import Heads
from .attention.masks import RingPlan
from .offload import Offloader, Parcel
from .regions import AfterWeights, BeforeWeights
from .tiles import Region, Tiles, detached, tensors_in, trained

Weights = tuple[BeforeWeights, AfterWeights]


@dataclass(frozen=True, kw_only=True)
class Recomputation:
    """One block on one micro-batch."""

    before: Region
    after: Region
    heads: Heads
    groups: Sequence[Attention]
    overlap: bool
    keep_attention: bool
    offloader: Offloader | None
    tiles: Tiles
    rotary: tuple[Tensor, Tensor]
    plan: RingPlan

    def __call__(self, x: Tensor, weights: Weights) -> Tensor:
        if not torch.is_grad_enabled():
            return self.forward(x, weights)[0]
        return _Recomputed.apply(x, self, weights, *trained(weights))  # pyright: ignore[reportReturnType]

    def forward(self, x: Tensor, weights: Weights) -> tuple[Tensor, list[Tensor]]:
        """The output, and what to keep of attention."""
        attended, lses = self._attend(x, weights[0])
        (y,) = self.tiles.forward(self.after, [x, *attended], weights[1])
        return y, attended + lses if self.keep_attention else []

    def backward(self, grad: Tensor, x: Tensor, weights: Weights, kept: list[Tensor]) -> list[Tensor]:
        """Turns `grad` into the gradient of `x`, in place, and returns the gradients of the trained weights."""
        count = len(self.groups)
        attended, lses = (kept[:count], kept[count:]) if kept else self._attend(x, detached(weights[0]))
        kept.clear()
        dtype = None if len(self.tiles.spans) == count == 1 else torch.float32  # what is summed once needs no more
        totals: Weights = tree_map_only(
            Tensor, lambda weight: torch.zeros_like(weight, dtype=dtype) if weight.requires_grad else None, weights
        )
        ratios = self._after_backward(grad, x, attended, weights[1], totals[1])
        self._attend_backward(grad, x, detached(weights[0]), totals[0], attended, ratios, lses)
        return tensors_in(totals)

    def _attend(self, x: Tensor, weights: BeforeWeights) -> tuple[list[Tensor], list[Tensor]]:
        """Each group's output for this rank's tokens, and its log-sum-exp for this rank's heads."""
        lses = []

        def attend(group: Attention, qkv: list[Tensor]) -> Pending[list[Tensor]]:
            out, lse = group.ring.forward(qkv[0], qkv[1], qkv[2], self.plan)
            qkv.clear()
            lses.append(lse)
            return group.all_to_all.to_tokens([out], [])

        results = self._by_group(lambda group: self._send(group, x, weights, []), attend)
        return [heads[0] for _, heads in results], lses

    def _after_backward(
        self, grad: Tensor, x: Tensor, attended: list[Tensor], weights: AfterWeights, totals: AfterWeights
    ) -> list[Tensor]:
        """Overwrites `attended` with its gradient, and returns all that attention's backward pass still needs of it.

        That pass sees a head's output only through its dot product with the output's gradient. So a multiple of the
        gradient with the same product serves as well, and one ratio a head is kept and exchanged instead of the output.
        """
        tiles = self.tiles
        ratios = [heads.new_empty(*heads.shape[:2], 1, dtype=torch.float32) for heads in attended]
        for span, grads in tiles.backward(self.after, [x, *attended], 1 + len(attended), weights, [grad], totals):
            grad[span] = grads.pop(0)
            for heads, ratio in zip(attended, ratios, strict=True):
                tiles.write(ratio, span, _projection_ratio(tiles.read(heads, span), grads[0]))
                tiles.write(heads, span, grads.pop(0))
        return ratios

    def _attend_backward(
        self,
        grad_x: Tensor,
        x: Tensor,
        weights: BeforeWeights,
        totals: BeforeWeights,
        grads: list[Tensor],
        ratios: list[Tensor],
        lses: list[Tensor],
    ) -> None:
        def send(group: Attention) -> Pending[list[Tensor]]:
            ratio = group.all_to_all.to_heads([ratios.pop(0)], [])
            return self._send(group, x, weights, grads).then(lambda tensors: tensors + ratio.wait())

        def differentiate(group: Attention, tensors: list[Tensor]) -> Pending[list[Tensor]]:
            grad, q, k, v, ratio = tensors
            tensors.clear()
            out = torch.mul(grad, ratio, out=grad.new_empty(grad.shape))
            dq, dk, dv = group.ring.backward(grad, q, k, v, out, lses.pop(0), self.plan)
            del grad, q, k, v, out
            return group.all_to_all.to_tokens([dq], [dk, dv])

        for group, grad_qkv in self._by_group(send, differentiate):
            own, own_totals = self._rows_for(group, weights), self._rows_for(group, totals)
            for span, parts in self.tiles.backward(self.before, [x, *self.rotary], 1, own, grad_qkv, own_totals):
                grad_x[span] += parts.pop()
            grad_qkv.clear()

    def _send(self, group: Attention, x: Tensor, weights: BeforeWeights, grads: list[Tensor]) -> Pending[list[Tensor]]:
        """Start a group's Q, K and V on their way, behind the next of `grads` if there is one."""
        q, k, v = self.tiles.forward(self.before, [x, *self.rotary], self._rows_for(group, weights))
        return group.all_to_all.to_heads([grads.pop(0), q] if grads else [q], [k, v])

    def _rows_for(self, group: Attention, weights: BeforeWeights) -> BeforeWeights:
        return weights.for_heads(group.heads, self.heads, 2 * self.rotary[0].shape[-1])

    def _by_group(
        self,
        send: Callable[[Attention], Pending[list[Tensor]]],
        work: Callable[[Attention, list[Tensor]], Pending[list[Tensor]]],
    ) -> Iterator[tuple[Attention, list[Tensor]]]:
        """Each group's result. With `overlap`, the next one's inputs and the last one's result travel meanwhile."""
        if not self.overlap:
            yield from ((group, work(group, send(group).wait()).wait()) for group in self.groups)
            return
        arriving, leaving = send(self.groups[0]), []
        for i, group in enumerate(self.groups):
            inputs = arriving.wait()
            if i + 1 < len(self.groups):
                arriving = send(self.groups[i + 1])
            leaving.append(work(group, inputs))
            if i:
                yield self.groups[i - 1], leaving.pop(0).wait()
        yield self.groups[-1], leaving.pop().wait()


def _projection_ratio(x: Tensor, onto: Tensor) -> Tensor:
    """r such that (r × onto) · onto = x · onto, along the last axis, in fp32."""
    onto = onto.float()
    return (x * onto).sum(-1, keepdim=True) / onto.square().sum(-1, keepdim=True).clamp(min=1e-37)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: Recomputation, weights: Weights, *_trained: Tensor) -> Tensor:
        y, kept = block.forward(x.detach(), detached(weights))
        saved = [x.detach(), *kept]
        ctx.block, ctx.weights = block, weights
        ctx.parcel = block.offloader.park(saved) if block.offloader else Parcel(saved)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = grads[0].contiguous()  # the block above made it for this one alone, so it may be overwritten
        saved = ctx.parcel.open()
        weights, ctx.weights = ctx.weights, None
        return grad, None, None, *ctx.block.backward(grad, saved.pop(0), weights, saved)
