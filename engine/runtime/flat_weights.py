"""Weights that lie end to end in one buffer, of which each rank owns some rows of every weight.

A collective writes a weight where the matmuls read it, and reads a gradient where they summed it, with no copy between.
Q, K and V lie side by side there, as do the gate and the up projection, and so need no joining.
"""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ...models.ops.fp8_matmuls import keep_scales
from ...models.ops.main_grad import MainGrad, add_gradient
from ...parallel_state.collectives import Pending, all_gather, ready, reduce_scatter
from ...parallel_state.layout import shard_box
from ...parallel_state.manager import Group
from ..plan.block import ALIGNMENT, LEAST_MESSAGE


class FlatWeights:
    """All of them learn, or none does. Each is cut as `shard_box` says, and padded to equal parts."""

    def __init__(
        self, weights: dict[str, nn.Parameter], group: Group, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`weights` are on the meta device. `dtype` is that in which they are gathered."""
        like, self.group = next(iter(weights.values())), group
        self._shapes = {name: weight.shape for name, weight in weights.items()}
        sizes = [math.prod(self._shard_shape(name, rank=0)) for name in weights]
        *starts, length = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        self._spans = {name: slice(at, at + size) for name, at, size in zip(weights, starts, sizes, strict=True)}
        self._large = [span for span in self._spans.values() if span.stop - span.start >= LEAST_MESSAGE]
        self._small = [span for span in self._spans.values() if span.stop - span.start < LEAST_MESSAGE]

        self._own = torch.zeros(length, dtype=like.dtype, device=device)
        self._is_in_place = group.size == 1 and dtype == like.dtype
        self._whole = self._own if self._is_in_place else self._own.new_empty(length * group.size, dtype=dtype)
        self.learns, self.shards = like.requires_grad, self.shards_of(self._own)
        # With a version counter of its own, a parameter can be gathered again while autograd has it saved.
        self.parameters = {
            name: nn.Parameter(self._rows(self._whole, span).view(-1)[: shape.numel()].view(shape).data, self.learns)
            for (name, span), shape in zip(self._spans.items(), self._shapes.values(), strict=True)
        }
        self._main_grad = MainGrad(self._whole) if self.learns else None
        self._fp8_scales = keep_scales(self._whole)
        self._arriving: list[Pending[Any]] = []
        self._is_gathered = True
        self.release()
        self.clear_gradients()

    def shards_of(self, own: Tensor) -> dict[str, Tensor]:
        """Returns this rank's rows of each weight, from a buffer that is laid out as its shards are."""
        shards = {}
        for name, span in self._spans.items():
            shape = self._shard_shape(name, self.group.rank)
            shards[name] = own[span][: math.prod(shape)].view(shape)
        return shards

    def prefetch(self) -> None:
        if self._is_gathered:
            return
        self._is_gathered, whole, group = True, self._whole, self.group
        whole.untyped_storage().resize_(whole.nbytes)
        if group.size == 1:
            whole.copy_(self._own)
            return
        own = self._own.to(whole.dtype)
        self._arriving += [all_gather(own[span], group, out=self._rows(whole, span).view(-1)) for span in self._large]
        if self._small:
            bundle = all_gather(torch.cat([own[span] for span in self._small]), group)
            self._arriving.append(
                bundle.then(lambda parts: _unpack(parts, [self._rows(whole, s) for s in self._small]))
            )

    def gather(self) -> None:
        self.prefetch()
        self._wait()

    def release(self) -> None:
        """Frees the parameters' memory. The next `gather` sees any change to the shards."""
        self._fp8_scales.clear()
        if self._is_gathered and not self._is_in_place:
            self._wait()
            self._whole.untyped_storage().resize_(0)
            self._is_gathered = False

    def clear_gradients(self) -> None:
        self.grad: Tensor | None = None  # It is laid out as the shards are, and summed over the ranks.
        self.unused = set(self._shapes) if self.learns else set()
        for parameter in self.parameters.values():
            parameter.grad = None
        if self._main_grad:
            self._main_grad.clear()

    def collect_gradients(self) -> None:
        """Takes over the gradients that autograd has, which are those that no matmul has summed."""
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                add_gradient(parameter, parameter.grad)
                parameter.grad = None
            if name in self.unused and self._main_grad and not self._main_grad.is_empty_at(parameter):
                self.unused.remove(name)

    def reduce(self) -> Pending[Tensor]:
        """Adds what all ranks have summed since the last call to `grad`, and gives that."""
        assert self._main_grad
        whole, group = self._main_grad.take(), self.group
        if group.size == 1:
            return ready(whole).then(self._add)
        own = torch.empty_like(self._own)
        leaving: list[Pending[Any]] = []
        leaving += [reduce_scatter(self._rows(whole, span).view(-1), group, out=own[span]) for span in self._large]
        if self._small:
            bundle = reduce_scatter(torch.cat([self._rows(whole, span) for span in self._small], 1).view(-1), group)
            leaving.append(bundle.then(lambda part: _unpack(part, [own[span][None] for span in self._small])))

        def finish() -> Tensor:
            while leaving:
                leaving.pop(0).wait()
            return self._add(own)

        return Pending(finish)

    def _shard_shape(self, name: str, rank: int) -> list[int]:
        return [len(span) for span in shard_box([range(size) for size in self._shapes[name]], self.group.size, rank)]

    def _add(self, own: Tensor) -> Tensor:
        self.grad = own if self.grad is None else self.grad.add_(own)
        return self.grad

    def _wait(self) -> None:
        while self._arriving:
            self._arriving.pop(0).wait()

    def _rows(self, whole: Tensor, span: slice) -> Tensor:
        """Returns one padded weight of a gathered buffer, with a row for each rank."""
        size = self.group.size
        return whole[span.start * size : span.stop * size].view(size, -1)


def _unpack(bundle: Tensor, targets: list[Tensor]) -> None:
    parts = bundle.view(len(targets[0]), -1).split([target.shape[1] for target in targets], dim=1)
    for target, part in zip(targets, parts, strict=True):
        target.copy_(part)
