"""Keeps a checksum for each block of a `.bin` and its `.idx`, so that they can be checked as they are read."""

import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from .listing import Listing
from .stored_files import BLOCK, StoredFile, stored_file

CHECKSUMS = ".checksums"
MAGIC = b"ITHSUM\x00\x01"
HEADER = struct.Struct("<8sQQQ")  # It holds the magic, the sizes of the .bin and .idx, and a checksum of all checksums.


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def checksums_of(tokens: IO[bytes], index: IO[bytes]) -> bytes:
    """Reads both files whole, and returns the content of `PREFIX.checksums`."""
    for file in tokens, index:
        file.seek(0)
    return checksums_of_chunks(*(iter(partial(file.read, 16 * BLOCK), b"") for file in (tokens, index)))


def checksums_of_chunks(tokens: Iterable[bytes | memoryview], index: Iterable[bytes | memoryview]) -> bytes:
    """Every chunk of a file but the last must be whole blocks."""
    sums, sizes = array("Q"), [0, 0]
    for number, chunks in enumerate((tokens, index)):
        for chunk in chunks:
            sums.extend(_hashes(memoryview(chunk)))
            sizes[number] += len(chunk)
    plain = np.asarray(sums, "<u8")
    total = xxhash.xxh3_64_intdigest(plain.tobytes())
    # The total is mixed in, so that files that are replaced under a run fail even if their checksums come along.
    return HEADER.pack(MAGIC, *sizes, total) + (plain ^ np.uint64(total)).tobytes()


@dataclass(frozen=True)
class Checksums:
    """The blocks of the `.bin` are numbered first, and then those of the `.idx`."""

    prefix: str
    total: int
    file: StoredFile | None = None
    """Stored checksums are read from it as they are needed."""
    held: bytes = b""
    """Holds the checksums instead, if they were computed at start-up."""

    def __post_init__(self) -> None:
        if self.file:  # Its time does not matter, since other checksums would not match.
            self.file.may_be_touched = True

    @classmethod
    def computed(cls, prefix: str, content: bytes) -> "Checksums":
        return cls(prefix, HEADER.unpack_from(content)[-1], held=content)

    @classmethod
    def stored(cls, prefix: str, sizes: tuple[int, int], listing: Listing) -> "Checksums":
        if not (stamp := listing.stamp(prefix + CHECKSUMS)):
            raise Refusal(f"{prefix}{CHECKSUMS} is a broken link, or no file. Copy it again, or delete it.")
        file, size = stored_file(prefix + CHECKSUMS, stamp), stamp.size
        magic, *described, total = HEADER.unpack(bytes(file.read(0, min(HEADER.size, size))).ljust(HEADER.size))
        if (magic, *described, size) != (MAGIC, *sizes, HEADER.size + 8 * sum(map(blocks_in, sizes))):
            raise Refusal(
                f"{prefix}{CHECKSUMS} is damaged, or is for other files than {prefix}.bin and .idx. Copy all three "
                "again. If the data was replaced on purpose, delete it."
            )
        return cls(prefix, total, file)

    def check(self, path: str, content: memoryview, offset: int, first_block: int) -> None:
        """`content` is whole blocks of the file `path`, from byte `offset`."""
        start = HEADER.size + 8 * (first_block + offset // BLOCK)
        stop = start + 8 * blocks_in(len(content))
        stored = self.file.read(start, stop) if self.file else self.held[start:stop]
        expected = np.frombuffer(stored, "<u8") ^ np.uint64(self.total)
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
