"""Copies a rank's shards to host memory, so that they can be written while training changes the originals."""

import math
import mmap
import threading

import torch

from ...models.hf_tensors import blocks_of
from ...parallel_state.errors import Failure
from ...parallel_state.layout import within
from ...parallel_state.pieces import Piece
from . import chunks
from .shards import Box


class HostCopy:
    """Every save reuses one block of host memory. Torch's pinned tensors would round sizes up to a power of two."""

    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None
        self._pinned = False
        self._tensors: dict[Box, torch.Tensor] = {}
        self._touching: threading.Thread | None = None

    def prepare(self, pieces: dict[str, Piece]) -> None:
        """Touches the pages in the background, since page faults would cost the first save far more than copying."""
        self._allocate(list(_split(pieces)))
        if self._memory is not None:
            self._touching = threading.Thread(target=self._memory[:: mmap.PAGESIZE].zero_, daemon=True)
            self._touching.start()

    @property
    def is_allocated(self) -> bool:
        return self._memory is not None

    def take(self, pieces: dict[str, Piece]) -> dict[Box, torch.Tensor]:
        sources = _split(pieces)
        devices = {source.device for source in sources.values() if source.is_cuda}
        if self._touching:
            self._touching.join()
        if sources.keys() != self._tensors.keys():
            self._allocate(list(sources))
        if devices and not self._pinned:
            self._pin()
        for device in devices:  # Another stream may still be writing, even to a tensor on the host.
            torch.cuda.synchronize(device)
        for box, source in sources.items():
            self._tensors[box].copy_(source, non_blocking=True)
        for device in devices:
            torch.cuda.synchronize(device)
        return self._tensors

    def free(self) -> None:
        if self._pinned and self._memory is not None:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())  # type: ignore[union-attr]
        self._memory, self._pinned, self._tensors = None, False, {}

    def _allocate(self, boxes: list[Box]) -> None:
        self.free()
        size = 4 * sum(math.prod(box.shape) for box in boxes)
        if not size:
            return
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise Failure(f"saving needs {size:,} bytes of host memory on this rank: {error.strerror}") from error
        self._memory, start = torch.frombuffer(memory, dtype=torch.uint8), 0
        for box in boxes:  # Each gets a storage of its own, since `torch.save` writes whole storages.
            count = math.prod(box.shape)
            flat = torch.frombuffer(memory, dtype=torch.float32, count=count, offset=start)
            self._tensors[box], start = flat.view(box.shape), start + 4 * count

    def _pin(self) -> None:
        assert self._memory is not None
        address, size = self._memory.data_ptr(), len(self._memory)
        if error := int(torch.cuda.cudart().cudaHostRegister(address, size, 1)):  # type: ignore[union-attr]
            raise Failure(f"saving could not pin {size:,} bytes of host memory: CUDA error {error}")
        self._pinned = True


def _split(pieces: dict[str, Piece]) -> dict[Box, torch.Tensor]:
    sources = {}
    for key, piece in pieces.items():
        data = piece.data.detach()
        if data.dtype != torch.float32 or not data.dim():
            raise ValueError(f"{key} must be fp32 with at least one dimension, not {data.dtype} {list(data.shape)}")
        for spans in blocks_of(piece.ranges, chunks.CHUNK_BYTES // data.itemsize) if data.numel() else ():
            box = Box(key, tuple(span.start for span in spans), tuple(map(len, spans)), tuple(piece.full_shape))
            sources[box] = data[tuple(map(within, spans, piece.ranges))]
    return sources
