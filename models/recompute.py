"""A block that saves only its input, and perhaps the mixer's result, and works the rest out again, a tile at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..parallel_state.torch_private import tree_map_only
from .execution import Context
from .ffn.feeding import Feeding
from .mixers.mixing import Call, Mixing
from .ops.main_grad import has_main_grad
from .segment import Segment
from .spec import Weights
from .tiles import Tiles, detached, tensors_in, trained


@dataclass(frozen=True)
class Recomputation:
    """One block on one micro-batch."""

    mixing: Mixing
    feeding: Feeding
    context: Context
    segment: Segment
    tiles: Tiles
    keeps_mixed: bool

    def __call__(self, x: Tensor, weights: Weights) -> list[Tensor]:
        """Returns the block's output, and any losses of its own."""
        if not torch.is_grad_enabled():
            return self.forward(x.detach(), detached(weights), save=lambda mixed, kept: None)
        return list(_Recomputed.apply(x, self, weights, *trained(weights)))  # pyright: ignore[reportArgumentType]

    def forward(self, x: Tensor, weights: Weights, save: Callable[[list[Tensor], list[Tensor]], None]) -> list[Tensor]:
        """`save` gets the two results of `Mixing.forward`, or empty lists if they are not to be kept."""
        call = Call(x, weights, self.context, self.tiles)
        mixed, kept = self.mixing.forward(call)
        return self.feeding.forward(call, mixed, lambda: save(mixed, kept) if self.keeps_mixed else save([], []))

    def backward(
        self, grads: list[Tensor], x: Tensor, weights: Weights, mixed: list[Tensor], kept: list[Tensor]
    ) -> list[Tensor | None]:
        """Turns `grads[0]` into the gradient of `x`, in place, and returns what autograd gets for trained weights."""
        call = Call(x, detached(weights), self.context, self.tiles)
        if not mixed:
            mixed, kept = self.mixing.forward(call)
        # Each tile and each group of heads adds a term. Without them there are at most two, which need no wider sum.
        dtype = None if len(self.tiles.spans) == self.mixing.group_count == 1 else torch.float32

        def total_of(weight: Tensor) -> Tensor | None:
            if not weight.requires_grad:
                return None
            return weight.detach() if has_main_grad(weight) else torch.zeros_like(weight, dtype=dtype)

        totals = tree_map_only(Tensor, total_of, weights)
        self.mixing.take_gradients(mixed, kept, self.feeding.backward(call, mixed, grads, totals), self.tiles)
        self.mixing.backward(call, mixed, kept, grads[0], totals)
        return [None if has_main_grad(total) else total for total in tensors_in(totals)]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: Recomputation, weights: Weights, *_trained: Tensor) -> tuple[Tensor, ...]:
        def save(mixed: list[Tensor], kept: list[Tensor]) -> None:
            ctx.block, ctx.weights, ctx.groups = block, weights, len(mixed)
            block.segment.save([x.detach(), *mixed, *kept])

        return tuple(block.forward(x.detach(), detached(weights), save))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = grads[0].contiguous()  # The block above made it for this one alone, so it may be overwritten.
        x, *kept = ctx.block.segment.take()
        mixed = [kept.pop(0) for _ in range(ctx.groups)]
        weights, ctx.weights = ctx.weights, None
        return grad, None, None, *ctx.block.backward([grad, *grads[1:]], x, weights, mixed, kept)
