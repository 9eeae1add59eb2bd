"""Offloads activations to pinned host memory. The copies run on a side stream, beside the next block's work."""

from typing import Any

import torch
from torch import Tensor


class Handle:
    """The tensors that one block saved, wherever they are."""

    def __init__(self, tensors: list[Tensor], offloader: "Offloader | None" = None) -> None:
        self._tensors, self._offloader = tensors, offloader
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
        if not tensors:
            raise RuntimeError("a recomputed block frees what it saved, so it cannot run backward twice")
        return tensors

    def prefetch(self) -> None:
        if self._offloader and self._arrival is None:
            self._tensors, self._arrival = self._offloader.fetch(self._tensors)


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._side = self._streams.Stream()
        self._leaving: tuple[list[Tensor], Any] | None = None
        self._last: Handle | None = None

    def offload(self, tensors: list[Tensor]) -> Handle:
        self._release()
        on_host = [torch.empty(x.shape, dtype=x.dtype, pin_memory=x.is_cuda) for x in tensors]
        self._leaving = tensors, self._copy(on_host, tensors)
        handle = Handle(on_host, self)
        handle.earlier, self._last = self._last, handle
        return handle

    def end_forward(self) -> None:
        self._release()
        self._last = None

    def fetch(self, on_host: list[Tensor]) -> tuple[list[Tensor], Any]:
        tensors = [torch.empty_like(x, device=self._device) for x in on_host]
        return tensors, self._copy(tensors, on_host)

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
