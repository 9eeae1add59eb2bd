"""Says where each value of a checkpoint lies. `docs/checkpoints.md` gives the format.

Tensors that the ranks cut alike, such as one weight of all layers with its moments, form a stack. A chunk is a box
of a stack, so the index has a few rows for each rank, however many layers the model has.
"""

import gzip
import math
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...models.spec import Shape
from .boxes import Box, box_at, is_tiling

VALUE_BYTES = 4
MOST_CHUNKS = 2**23  # A job needs some 20 to 50 for each rank.
_MOST_VALUES = 2**50
_GZIP = 16 + zlib.MAX_WBITS


class Stack(NamedTuple):
    keys: Sequence[str]
    shape: Shape  # Each of its tensors has this shape.

    @property
    def stacked_shape(self) -> Shape:
        return len(self.keys), *self.shape


class Chunk(NamedTuple):
    """The first axis of its box counts the stack's tensors."""

    stack: int
    shard: int
    box: Box


class Index:
    """`rows` has a chunk's stack, shard, offset and size in each row, and is sorted by stack.

    A shard holds its chunks in the order of the rows. Stacks with fewer axes than others end in axes of size 1.
    """

    def __init__(self, stacks: Sequence[Stack], rows: np.ndarray) -> None:
        self.stacks, self._rows, self._shards = stacks, rows, rows[:, 1]
        self._offsets, self._sizes = np.split(rows[:, 2:], 2, axis=1)
        self._first_rows = np.searchsorted(rows[:, 0], np.arange(len(stacks) + 1))

    def __len__(self) -> int:
        return len(self._rows)

    @classmethod
    def of(cls, stacks: Sequence[Stack], chunks: Sequence[Chunk]) -> "Index":
        axes = _axes(stacks)
        rows = np.empty((len(chunks), 2 + 2 * axes), np.int64)
        for row, (stack, shard, box) in zip(rows, chunks, strict=True):
            box += (range(1),) * (axes - len(box))
            row[:] = stack, shard, *(span.start for span in box), *map(len, box)
        return cls(stacks, rows[np.argsort(rows[:, 0], kind="stable")])

    @cached_property
    def encoded(self) -> bytes:
        """It is stored column by column, which compresses far better."""
        return gzip.compress(self._rows.T.astype("<i8", order="C").data, compresslevel=3, mtime=0)

    @classmethod
    def decode(cls, stacks: Sequence[Stack], content: bytes, count: int, shards: int) -> "Index":
        """Raises `ValueError` unless there are `count` chunks, each within its stack and in one of the `shards`."""
        axes = _axes(stacks)
        if count > MOST_CHUNKS or (values := sum(math.prod(stack.stacked_shape) for stack in stacks)) > _MOST_VALUES:
            raise ValueError("it is larger than any checkpoint's")
        try:
            raw = zlib.decompressobj(_GZIP).decompress(content, 8 * count * (2 + 2 * axes) + 1)
        except zlib.error:
            raise ValueError("it is not in gzip's format") from None
        rows = np.frombuffer(raw, "<i8").reshape(2 + 2 * axes, count).T
        index, numbers = cls(stacks, rows), rows[:, 0]
        if (rows < 0).any() or (numbers >= len(stacks)).any() or (np.diff(numbers) < 0).any():
            raise ValueError("its rows are not those of the stacks, in order")
        for number, stack in enumerate(stacks):
            offsets, sizes = index._boxes_of(number)
            shape = np.array(stack.stacked_shape + (1,) * (axes - 1 - len(stack.shape)))
            if (sizes < 1).any() or (sizes > shape - offsets).any():
                raise ValueError(f"a chunk lies outside {stack.keys[0][:120]}")
        if (index._shards >= shards).any() or index._sizes.prod(1).sum(dtype=np.float64) != values:
            raise ValueError("its chunks do not add up to the tensors")
        return index

    def is_tiled(self, stack: int) -> bool:
        shape = self.stacks[stack].stacked_shape
        offsets, sizes = self._boxes_of(stack)
        return is_tiling(offsets[:, : len(shape)], sizes[:, : len(shape)], shape)

    @cached_property
    def shard_bytes(self) -> dict[int, int]:
        """Returns how many bytes of values each shard has. A rank with none writes no shard."""
        shards, places = np.unique(self._shards, return_inverse=True)
        sizes = np.zeros(len(shards), np.int64)
        np.add.at(sizes, places, self._chunk_bytes)
        return dict(zip(shards.tolist(), sizes.tolist(), strict=True))

    def meeting(self, stack: int, box: Box) -> list[tuple[Chunk, int]]:
        """Returns the chunks that meet a box of the stack, each with the place of its first byte in its shard."""
        offsets, sizes = self._boxes_of(stack)
        meets = np.ones(len(offsets), bool)
        for axis, span in enumerate(box):
            meets &= (offsets[:, axis] < span.stop) & (offsets[:, axis] + sizes[:, axis] > span.start)
        rows = self._first_rows[stack] + np.flatnonzero(meets)
        return [(self._chunk(row), int(self._starts[row])) for row in rows]

    def _chunk(self, row: int) -> Chunk:
        stack, shard = self._rows[row, :2].tolist()
        box = box_at(self._offsets[row].tolist(), self._sizes[row].tolist())
        return Chunk(stack, shard, box[: 1 + len(self.stacks[stack].shape)])

    def _boxes_of(self, stack: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(*self._first_rows[stack : stack + 2])
        return self._offsets[rows], self._sizes[rows]

    @property
    def _chunk_bytes(self) -> np.ndarray:
        return VALUE_BYTES * self._sizes.prod(1)

    @cached_property
    def _starts(self) -> np.ndarray:
        order = np.argsort(self._shards, kind="stable")
        sizes, shards = self._chunk_bytes[order], self._shards[order]
        before = np.cumsum(sizes) - sizes
        starts = np.empty_like(before)
        starts[order] = before - before[np.searchsorted(shards, shards)]
        return starts


def _axes(stacks: Sequence[Stack]) -> int:
    return 1 + max((len(stack.shape) for stack in stacks), default=0)
