"""A shard is one rank's values, followed by a checksum for each block of them. So any range can be checked alone."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from ..storage.locations import Location
from .files import CorruptCheckpoint, read_part, writing

BLOCK_BYTES = 2**18
_CHECKSUM = np.dtype("<u8")
_PAGE = 4096  # Checksums are read this many at a time.
_WRITTEN_BLOCKS = 16  # One write takes this many.


class ShardFile(NamedTuple):
    path: Location
    value_bytes: int

    @classmethod
    def of(cls, folder: Location, save_id: str, shard: int, value_bytes: int) -> "ShardFile":
        """The save's id keeps the last ranks of a killed job away from its successor's files."""
        return cls(folder / shard_name(save_id, shard), value_bytes)

    @property
    def blocks(self) -> int:
        return -(-self.value_bytes // BLOCK_BYTES)

    @property
    def size(self) -> int:
        return self.value_bytes + _CHECKSUM.itemsize * self.blocks

    def write(self, values: np.ndarray, tick: Callable[[], None]) -> None:
        checksums = np.empty(self.blocks, _CHECKSUM)
        with writing(self.path) as file:
            for first in range(0, self.blocks, _WRITTEN_BLOCKS):
                part = values[first * BLOCK_BYTES :][: _WRITTEN_BLOCKS * BLOCK_BYTES]
                checksums[first : first + _WRITTEN_BLOCKS] = self.checksums_of(part, first)
                file.write(part.data)
                tick()
            file.write(checksums.tobytes())

    def checksums_of(self, values: np.ndarray, first_block: int) -> list[int]:
        """The seed ties a block to its file's name and its place there, so that none can stand in for another."""
        seed = xxhash.xxh3_64_intdigest(self.path.name.encode()) + first_block
        blocks = (values[start : start + BLOCK_BYTES] for start in range(0, len(values), BLOCK_BYTES))
        return [xxhash.xxh3_64_intdigest(block.data, (seed + number) % 2**64) for number, block in enumerate(blocks)]


def shard_name(save_id: str, shard: int) -> str:
    return f"shard-{shard:05d}-{save_id}.bin"


def blocks_around(start: int, stop: int) -> range:
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))


class ShardReader:
    """Several threads may use one. It keeps at most 8 MiB of checksums."""

    def __init__(self) -> None:
        self._page = lru_cache(256)(_read_page)

    def read(self, shard: ShardFile, blocks: range) -> np.ndarray:
        start, stop = blocks.start * BLOCK_BYTES, min(blocks.stop * BLOCK_BYTES, shard.value_bytes)
        values = read_part(shard.path, start, stop - start)
        for block, checksum in zip(blocks, shard.checksums_of(values, blocks.start), strict=True):
            if checksum != int(self._page(shard, block // _PAGE)[block % _PAGE]):
                where = f"in the block at byte {block * BLOCK_BYTES:,}"
                raise CorruptCheckpoint(f"{shard.path} does not match its checksum, {where}")
        return values


def _read_page(shard: ShardFile, page: int) -> np.ndarray:
    first, width = page * _PAGE, _CHECKSUM.itemsize
    count = min(_PAGE, shard.blocks - first)
    return read_part(shard.path, shard.value_bytes + first * width, count * width).view(_CHECKSUM)
