"""Offloads activations to pinned host memory. The copies run on a side stream, beside the next block's work."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class _OnHost(NamedTuple):
    """Torch's pinned allocator rounds each size up to a power of two, so a tensor is stored as a sum of those."""

    pieces: list[Tensor]
    shape: torch.Size

    @classmethod
    def like(cls, x: Tensor) -> "_OnHost":
        count = x.numel()
        sizes = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1] or [0]
        return cls([torch.empty(size, dtype=x.dtype, pin_memory=x.is_cuda) for size in sizes], x.shape)

    def pieces_of(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.view(-1).split([len(piece) for piece in self.pieces])


class Handle:
    """The tensors that one block saved, wherever they are."""

    def __init__(self, tensors: list[Any], offloader: "Offloader | None" = None) -> None:
        self._tensors: list[Any] = tensors
        self._offloader = offloader
        self._arrival: Any = None
        self.earlier: Handle | None = None  # It is wanted next, since the backward pass runs in reverse.

    def take(self) -> list[Tensor]:
        """Returns the tensors, on the device. The handle lets go of them, so that each is freed after its last use."""
        if self._offloader:
            self.prefetch()
            self._offloader.wait_for(self._arrival)
            if self.earlier:
                self.earlier.prefetch()
        tensors, self._tensors, self.earlier = self._tensors, [], None
        return tensors

    def prefetch(self) -> None:
        if self._offloader and self._arrival is None:
            self._tensors, self._arrival = self._offloader.fetch(self._tensors)


class Offloader:
    def __init__(self, device: torch.device, prefetches: bool = True) -> None:
        self._device, self._streams, self._prefetches = device, torch.get_device_module(device), prefetches
        self._side = self._streams.Stream()
        self._leaving: tuple[list[Tensor], Any] | None = None
        self._last: Handle | None = None

    def offload(self, tensors: list[Tensor]) -> Handle:
        self._release()
        tensors = [x.contiguous() for x in tensors]
        on_host = [_OnHost.like(x) for x in tensors]
        self._leaving = tensors, self._copy(*_paired(on_host, tensors))
        handle = Handle(on_host, self)
        if self._prefetches:
            handle.earlier, self._last = self._last, handle
        return handle

    def flush(self, above: Tensor | None = None) -> None:
        """Ends a run of offloads. The last one starts back once `above`, the next layer's output, has its gradient."""
        self._release()
        last, self._last = self._last, None
        if last and above is not None and above.requires_grad:
            above.register_hook(lambda _: last.prefetch())

    def fetch(self, on_host: list[_OnHost]) -> tuple[list[Tensor], Any]:
        tensors = [torch.empty(x.shape, dtype=x.pieces[0].dtype, device=self._device) for x in on_host]
        return tensors, self._copy(*reversed(_paired(on_host, tensors)))

    def wait_for(self, event: Any) -> None:
        self._streams.current_stream().wait_event(event)

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> Any:
        self._side.wait_stream(self._streams.current_stream())
        event = self._streams.Event()
        with self._streams.stream(self._side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
            event.record()
        return event

    def _release(self) -> None:
        """Device memory goes back to the allocator only once the main stream is past its copy."""
        if self._leaving:
            self.wait_for(self._leaving[1])
            self._leaving = None


def _paired(on_host: list[_OnHost], tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns all pieces on the host, and the views of `tensors` that go with them."""
    views = [view for stored, x in zip(on_host, tensors, strict=True) for view in stored.pieces_of(x)]
    return [piece for stored in on_host for piece in stored.pieces], views
