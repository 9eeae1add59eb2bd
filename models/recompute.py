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
from ..parallel_state.torch_private import tree_flatten, tree_map_only, tree_unflatten
from .attention.function import Attention
from .attention.heads import Heads
from .attention.masks import RingPlan
from .offload import Offloader, Parcel
from .regions import AfterWeights, BeforeWeights
from .tiles import Region, Tiles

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
        leaves, structure = tree_flatten(weights)
        if not torch.is_grad_enabled():
            return self.forward(x, weights, None)
        return _Recomputed.apply(x, self, structure, *leaves)  # pyright: ignore[reportReturnType]

    def forward(self, x: Tensor, weights: Weights, kept: list[Tensor] | None) -> Tensor:
        attended = self._attend(x, weights[0], kept)
        return self.tiles.forward(self.after, [x, *attended], weights[1])[0]

    def backward(self, grad: Tensor, x: Tensor, weights: Weights, kept: list[Tensor]) -> Weights:
        """Turns `grad` into the gradient of `x`, in place, and returns the gradients of the weights."""
        if kept:
            arriving = [g.exchange.to_tokens([out], []) for g, out in zip(self.groups, kept[::2], strict=True)]
            attended = [pending.wait()[0] for pending in arriving]
        else:
            attended = self._attend(x, weights[0], kept)
        if self.groups[0].exchange.is_local:  # then these are the kept tensors themselves
            attended = [heads.clone() for heads in attended]
        summed_once = len(self.tiles.spans) == len(self.groups) == 1
        totals: Weights = tree_map_only(
            Tensor, lambda weight: torch.zeros_like(weight, dtype=None if summed_once else torch.float32), weights
        )
        self.tiles.backward(
            self.after,
            [x, *attended],
            weights[1],
            [grad],
            token_grads=[grad, *attended],
            weight_grads=totals[1],
            store=Tensor.copy_,
        )
        self._attend_backward(grad, x, weights[0], totals[0], attended, kept)
        return totals

    def _attend(self, x: Tensor, weights: BeforeWeights, kept: list[Tensor] | None) -> list[Tensor]:
        """Each group's output for this rank's tokens. `kept` gains its output and log-sum-exp, by heads."""

        def attend(group: Attention, qkv: list[Tensor]) -> Pending[list[Tensor]]:
            out, lse = group.ring.forward(qkv[0], qkv[1], qkv[2], self.plan)
            qkv.clear()
            if kept is not None:
                kept.extend([out, lse])
            return group.exchange.to_tokens([out], [])

        results = self._by_group(lambda group: self._send(group, x, weights, []), attend)
        return [heads[0] for _, heads in results]

    def _attend_backward(
        self,
        grad_x: Tensor,
        x: Tensor,
        weights: BeforeWeights,
        totals: BeforeWeights,
        grads: list[Tensor],
        kept: list[Tensor],
    ) -> None:
        def differentiate(group: Attention, tensors: list[Tensor]) -> Pending[list[Tensor]]:
            grad, q, k, v = tensors
            tensors.clear()
            dq, dk, dv = group.ring.backward(grad, q, k, v, kept.pop(0), kept.pop(0), self.plan)
            del grad, q, k, v
            return group.exchange.to_tokens([dq], [dk, dv])

        for group, grad_qkv in self._by_group(lambda group: self._send(group, x, weights, grads), differentiate):
            self.tiles.backward(
                self.before,
                [x, *self.rotary],
                weights.for_heads(group.heads, self.heads),
                grad_qkv,
                token_grads=[grad_x],
                weight_grads=totals.for_heads(group.heads, self.heads),
                store=Tensor.add_,
            )
            grad_qkv.clear()

    def _send(self, group: Attention, x: Tensor, weights: BeforeWeights, grads: list[Tensor]) -> Pending[list[Tensor]]:
        """Start a group's Q, K and V on their way, behind the next of `grads` if there is one."""
        q, k, v = self.tiles.forward(self.before, [x, *self.rotary], weights.for_heads(group.heads, self.heads))
        return group.exchange.to_heads([grads.pop(0), q] if grads else [q], [k, v])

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


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: Recomputation, structure: Any, *leaves: Tensor | None) -> Tensor:
        saved = [x.detach()]
        weights = tree_map_only(Tensor, Tensor.detach, tree_unflatten(leaves, structure))
        y = block.forward(saved[0], weights, saved if block.keep_attention else None)
        ctx.block, ctx.structure = block, structure
        ctx.parcel = block.offloader.park(saved) if block.offloader else Parcel(saved)
        ctx.save_for_backward(*leaves)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = grads[0].contiguous()  # the block above made it for this one alone, so it may be overwritten
        weights = tree_map_only(Tensor, Tensor.detach, tree_unflatten(ctx.saved_tensors, ctx.structure))
        saved = ctx.parcel.open()
        totals = ctx.block.backward(grad, saved.pop(0), weights, saved)
        return grad, None, None, *tree_flatten(totals)[0]
