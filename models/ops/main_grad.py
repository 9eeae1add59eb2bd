"""The fp32 buffer in which weights' gradients are summed, by the matmuls themselves where they can.

It is laid out as the buffer that holds the weights, and hangs on that one's storage. So any view of a weight, such as
the rows of some heads, finds its gradient, and compiled code never sees the buffer.
"""

import torch
from torch import Tensor

from ...parallel_state.layout import overlap


class MainGrad:
    """It takes memory from its first term until `take`. A first term overwrites, so nothing is cleared beforehand."""

    def __init__(self, weights: Tensor) -> None:
        self._size, self._device = weights.numel(), weights.device
        setattr(weights.untyped_storage(), "main_grad", self)  # noqa: B010 (storages have no such field of their own)
        self.clear()

    def clear(self) -> None:
        self._buffer: Tensor | None = None
        self._unwritten = [range(self._size)]

    def is_empty_at(self, weight: Tensor) -> bool:
        span = _span(weight)
        return any(len(overlap(gap, span)) == len(span) for gap in self._unwritten)

    def claim(self, weight: Tensor, overwrites: bool = True) -> tuple[Tensor, bool]:
        """Returns a weight's gradient, and whether the caller must overwrite it rather than add to it."""
        span, first = _span(weight), overwrites and weight.is_contiguous() and self.is_empty_at(weight)
        buffer = self._cleared(range(0) if first else span)
        sides = range(span.start), range(span.stop, self._size)
        self._unwritten = [part for gap in self._unwritten for side in sides if (part := overlap(gap, side))]
        return buffer.as_strided(weight.shape, weight.stride(), weight.storage_offset()), first

    def take(self) -> Tensor:
        """Returns the sums, with zeros where there was no term, and starts anew."""
        buffer = self._cleared(range(self._size))
        self.clear()
        return buffer

    def _cleared(self, span: range) -> Tensor:
        if self._buffer is None:
            self._buffer = torch.empty(self._size, dtype=torch.float32, device=self._device)
        for gap in self._unwritten:
            if part := overlap(gap, span):
                self._buffer[part.start : part.stop].zero_()
        return self._buffer


def has_main_grad(weight: Tensor) -> bool:
    """A copy of a weight has none, nor has a frozen weight or a weight of a model that is not sharded."""
    return hasattr(weight.untyped_storage(), "main_grad")


def main_grad_of(weight: Tensor) -> MainGrad:
    return getattr(weight.untyped_storage(), "main_grad")  # noqa: B009


def add_gradient(weight: Tensor, grad: Tensor) -> None:
    total, first = main_grad_of(weight).claim(weight)
    (total.copy_ if first else total.add_)(grad)


def add_product(total: Tensor, first: bool, left: Tensor, right: Tensor) -> None:
    """Adds left @ right to `total`, which may be wider than they are. The `first` product overwrites it."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if first else 1, out=total)
    else:  # Torch has that matmul only on a GPU.
        (total.copy_ if first else total.add_)(left @ right)


def _span(weight: Tensor) -> range:
    """Returns the places in its storage, from its first element to its last."""
    last = sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    start = int(weight.storage_offset())
    return range(start, start + (last + 1) * bool(weight.numel()))
