"""Copies a rank's share of a checkpoint to host memory, so that it can be written while training goes on."""

import math
import mmap
import threading
from collections.abc import Sequence

import numpy as np
import torch

from ...parallel_state.errors import Failure
from ...parallel_state.layout import within
from ...parallel_state.pieces import Piece
from .boxes import shape_of
from .division import Holdings, Part


class HostCopy:
    """Every save reuses one block, laid out as the shard. Torch's pinned tensors would round up to a power of two."""

    def __init__(self, holdings: Holdings, parts: Sequence[Part]) -> None:
        self._holdings = holdings
        self._parts, self._counts = parts, [math.prod(shape_of(part.box)) for part in parts]
        self._memory: torch.Tensor | None = None
        self._pinned = False
        self._touching: threading.Thread | None = None

    def prepare(self) -> None:
        """Touches the pages in the background, since page faults would cost the first save far more than copying."""
        if self._memory is None:
            pages = self._allocated().view(torch.uint8)[:: mmap.PAGESIZE]
            self._touching = threading.Thread(target=pages.zero_, daemon=True)
            self._touching.start()

    def take(self, pieces: dict[str, Piece]) -> np.ndarray:
        """Returns the shard's bytes."""
        if holdings_of(pieces) != self._holdings:
            raise ValueError("a save has other tensors or boxes than those that the ranks divided between them")
        sources = [pieces[key].data.detach()[tuple(map(within, box, pieces[key].ranges))] for key, box in self._parts]
        devices, memory = {piece.data.device for piece in pieces.values() if piece.data.is_cuda}, self._allocated()
        if self._touching:
            self._touching.join()
        if devices and sources and not self._pinned:
            self._pin(memory)
        for device in devices:  # Another stream may still be writing, even to a tensor on the host.
            torch.cuda.synchronize(device)
        pairs = zip(sources, memory.split(self._counts) if sources else (), strict=True)
        # Offloaded state goes first, so that the host never writes to the block while a device does.
        for source, target in sorted(pairs, key=lambda pair: pair[0].is_cuda):
            target.view(source.shape).copy_(source, non_blocking=True)
        for device in devices:
            torch.cuda.synchronize(device)
        return memory.numpy().view(np.uint8)

    def free(self) -> None:
        if self._pinned and self._memory is not None:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())  # type: ignore[union-attr]
        self._memory, self._pinned = None, False

    def _allocated(self) -> torch.Tensor:
        if self._memory is None:
            size = torch.float32.itemsize * (count := sum(self._counts))
            try:
                memory = mmap.mmap(-1, size or mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise Failure(f"saving needs {size:,} bytes of host memory on this rank: {error.strerror}") from error
            self._memory = torch.frombuffer(memory, dtype=torch.float32)[:count]
        return self._memory

    def _pin(self, memory: torch.Tensor) -> None:
        address, size = memory.data_ptr(), memory.nbytes
        if error := int(torch.cuda.cudart().cudaHostRegister(address, size, 1)):  # type: ignore[union-attr]
            raise Failure(f"saving could not pin {size:,} bytes of host memory: CUDA error {error}")
        self._pinned = True


def holdings_of(pieces: dict[str, Piece]) -> Holdings:
    for key, piece in pieces.items():
        if (data := piece.data).dtype != torch.float32 or not data.dim():
            raise ValueError(f"{key} must be fp32 with at least one dimension, not {data.dtype} {list(data.shape)}")
    return {key: (tuple(piece.full_shape), piece.ranges) for key, piece in pieces.items()}
