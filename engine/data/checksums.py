"""Keeps a checksum for each block of a `.bin` and its `.idx`, so that they can be checked as they are read."""

import io
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from .streams import open_raw

CHECKSUMS = ".checksums"
BLOCK = 2**16  # A block has this many bytes.
MAGIC = b"ITHSUM\x00\x01"
HEADER = struct.Struct("<8sQQQ")  # It holds the magic, the sizes of the .bin and .idx, and a checksum of all checksums.


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def checksums_of(tokens: IO[bytes], index: IO[bytes]) -> bytes:
    """Reads both files whole, and returns the content of `PREFIX.checksums`."""
    sums, sizes = array("Q"), []
    for file in tokens, index:
        file.seek(0)
        while chunk := file.read(16 * BLOCK):
            sums.extend(_hashes(memoryview(chunk)))
        sizes.append(file.tell())
    plain = np.asarray(sums, "<u8")
    total = xxhash.xxh3_64_intdigest(plain.tobytes())
    # The total is mixed in, so that files that are replaced under a run fail even if their checksums come along.
    return HEADER.pack(MAGIC, *sizes, total) + (plain ^ np.uint64(total)).tobytes()


def compute_checksums(prefix: str) -> bytes:
    with open_raw(f"{prefix}.bin") as tokens, open_raw(f"{prefix}.idx") as index:
        return checksums_of(tokens, index)


@dataclass(frozen=True)
class Checksums:
    """The blocks of the `.bin` are numbered first, and then those of the `.idx`."""

    prefix: str
    total: int
    held: bytes | None = None
    """Holds the checksums if they were computed at start-up. Otherwise they are read from the file as needed."""

    @classmethod
    def computed(cls, prefix: str) -> "Checksums":
        content = compute_checksums(prefix)
        return cls(prefix, HEADER.unpack_from(content)[-1], content)

    @classmethod
    def stored(cls, prefix: str, sizes: tuple[int, int]) -> "Checksums":
        with open_raw(prefix + CHECKSUMS) as file:
            magic, *described, total = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
            size = file.seek(0, 2)
        if (magic, *described, size) != (MAGIC, *sizes, HEADER.size + 8 * sum(map(blocks_in, sizes))):
            raise Refusal(
                f"{prefix}{CHECKSUMS} is damaged, or is for other files than {prefix}.bin and .idx. Copy all three "
                "again. If the data was replaced on purpose, delete it."
            )
        return cls(prefix, total)

    def check(self, path: str, content: memoryview, offset: int, first_block: int) -> None:
        """`content` is whole blocks of the file `path`, from byte `offset`."""
        start = HEADER.size + 8 * (first_block + offset // BLOCK)
        size = 8 * blocks_in(len(content))
        with io.BytesIO(self.held) if self.held else open_raw(self.prefix + CHECKSUMS) as file:
            file.seek(start)
            expected = np.frombuffer(file.read(size).ljust(size), "<u8") ^ np.uint64(self.total)
        if not len(wrong := np.flatnonzero(expected != np.fromiter(_hashes(content), "<u8"))):
            return
        where = f"in the {BLOCK:,} bytes from byte {offset + int(wrong[0]) * BLOCK:,}"
        if self.held:
            raise Refusal(f"{path} changed under the run, {where}. Restore it and resume.")
        raise Refusal(
            f"{path} does not match its checksum {where}: it is damaged, or has changed. Copy or prepare it again. "
            f"If it was changed on purpose, delete {self.prefix}{CHECKSUMS}."
        )


def _hashes(content: memoryview) -> Iterable[int]:
    return (xxhash.xxh3_64_intdigest(content[start : start + BLOCK]) for start in range(0, len(content), BLOCK))
