"""Reads and writes Megatron's token files: `.bin` holds the ids, and `.idx` cuts them into sequences and documents."""

import mmap
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...parallel_state.errors import Refusal
from .checksums import BLOCK, CHECKSUMS, Checksums, blocks_in
from .vocabulary import Vocabulary

MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")  # It holds the magic, the version, the dtype's code and the lengths of the tables.
DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
MAX_EMPTY = 2**22  # This many empty sequences or documents in one read bound what a damaged index makes us allocate.
SCAN_SEQUENCES = 4096  # More are read with read-ahead: on a network disk, a fault for each page would take hours.
BYTES_CHECKED_AT_ONCE = 2**24
ENTRIES_WRITTEN_AT_ONCE = 2**16
MAX_LENGTH = 2**31 - 1

# The tables hold each sequence's length in tokens, each sequence's offset in bytes, and each document's first sequence.
Tables = tuple[np.ndarray, np.ndarray, np.ndarray]


class _File:
    """Remembers a file as it was at start-up."""

    def __init__(self, path: str, first_block: int) -> None:
        if not os.path.isfile(path):
            raise Refusal(f"{path} is missing. A Megatron corpus is a pair of files, PREFIX.bin and PREFIX.idx.")
        status = os.stat(path)
        self.path, self.size, self.changed, self.first_block = path, status.st_size, status.st_mtime_ns, first_block


class IndexedShard:
    """Reads one `.bin`/`.idx` pair.

    Files are mapped for one read at a time. So any number of shards keeps none open, resident memory does not grow
    with what was read, and a file that has shrunk since start-up is an error message instead of a bus error.
    """

    origins = ()

    def __init__(self, prefix: str) -> None:
        self.prefix, self._bin = prefix, _File(f"{prefix}.bin", 0)
        self._index = _File(f"{prefix}.idx", blocks_in(self._bin.size))
        self.path, self.stored_bytes = self._bin.path, self._bin.size + self._index.size
        self.changed = max(self._bin.changed, self._index.changed)
        self.checksums: Checksums | None = None
        """If there are any, all that is read must match them. Otherwise the files' times must stay the same."""
        self._require(self._index.size >= HEADER.size, f"its {self._index.size} bytes do not hold a header")
        header = self._map(self._index, 0, HEADER.size)
        magic, version, code, self.sequences, entries = HEADER.unpack(header)
        self._require(magic == MAGIC, f"it starts with {magic!r}, not {MAGIC!r}")
        self._require(version == 1, f"its version is {version}, not 1")
        self._require(code in DTYPES, f"its dtype code {code} is not that of an integer type")
        expected = HEADER.size + 12 * self.sequences + 8 * entries
        self._require(
            entries > 0 and self._index.size == expected,
            f"it has {self._index.size} bytes and a header that counts {self.sequences} sequences and "
            f"{entries - 1} documents, which take {expected}",
        )
        self._dtype = DTYPES[code]
        self.size, self.documents = self._bin.size // self._dtype.itemsize, entries - 1
        self._check_ends()
        if os.path.lexists(prefix + CHECKSUMS):
            self.checksums = Checksums.stored(prefix, (self._bin.size, self._index.size))

    def bounds(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        """Returns the number of the first document that tokens `[start, stop)` touch, and the bounds of all those."""
        width, where = self._dtype.itemsize, f" near token {start}"
        _, offsets, documents = tables = self._tables()
        # The tables are unaligned, so np.searchsorted would copy them whole.
        first = bisect_right(offsets, start * width, lo=1) - 1
        end = bisect_left(offsets, stop * width, lo=first + 1)
        head = bisect_right(documents, first, lo=1, hi=self.documents) - 1
        tail = bisect_left(documents, end, lo=head + 1, hi=self.documents)
        # One more entry is checked on each side, because a search can step over the entry that is out of order.
        self._check(tables, range(first, end), range(max(head - 1, 0), tail + 1), stop - start, where)
        bounds = self._offsets_of(offsets, documents[head : tail + 1]) // width
        self._require(
            0 <= bounds[0] <= start < bounds[1] and bounds[-2] < stop <= bounds[-1] <= self.size,
            f"its offsets are wrong{where}",
        )
        offsets_at, documents_at = HEADER.size + 4 * self.sequences, HEADER.size + 12 * self.sequences
        self._verify(self._index, offsets_at + 8 * int(documents[head]), offsets_at + 8 * int(documents[tail]) + 8)
        self._verify(self._index, documents_at + 8 * head, documents_at + 8 * tail + 8)
        return head, bounds

    def tokens(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        return np.frombuffer(self._read(self._bin, start * width, stop * width), self._dtype).astype(np.int64)

    def read(self, start: int, stop: int, vocabulary: Vocabulary) -> tuple[np.ndarray, bool]:
        vocabulary.check(ids := self.tokens(start, stop), self.path, start)
        return ids, True

    def sequence_starts(self, sequences: ArrayLike) -> np.ndarray:
        """Returns the offset of each sequence's first token. One past the last sequence gives the size."""
        return self._offsets_of(self._tables()[1], np.asarray(sequences)) // self._dtype.itemsize

    def check_whole_index(self) -> None:
        self._check(self._tables(), range(self.sequences), range(self.documents), self.size, "")
        self._verify(self._index, 0, self._index.size)

    def verify_whole(self) -> None:
        for file in self._bin, self._index:
            self._verify(file, 0, file.size)

    def _verify(self, file: _File, start: int, stop: int) -> None:
        for at in range(start, stop, BYTES_CHECKED_AT_ONCE) if self.checksums else ():
            self._read(file, at, min(at + BYTES_CHECKED_AT_ONCE, stop))

    def _read(self, file: _File, start: int, stop: int) -> memoryview:
        if not self.checksums:
            return self._map(file, start, stop, ahead=True)
        low = start - start % BLOCK
        blocks = self._map(file, low, min(blocks_in(stop) * BLOCK, file.size), ahead=True)
        self.checksums.check(file.path, blocks, low, file.first_block)
        return blocks[start - low : stop - low]

    def _tables(self, scan: bool = False) -> Tables:
        count = self.sequences
        tables = self._map(self._index, HEADER.size, self._index.size, scan=scan)
        return (
            np.frombuffer(tables[: 4 * count], "<i4"),
            np.frombuffer(tables[4 * count : 12 * count], "<i8"),
            np.frombuffer(tables[12 * count :], "<i8"),
        )

    def _check(self, tables: Tables, sequences: range, documents: range, tokens: int, where: str) -> None:
        self._require(
            max(len(sequences), len(documents)) <= tokens + MAX_EMPTY,
            f"it has over {MAX_EMPTY} empty sequences or documents{where}",
        )
        lengths, offsets, heads = self._tables(scan=True) if len(sequences) > SCAN_SEQUENCES else tables
        sizes = lengths[sequences.start : sequences.stop].astype(np.int64) * self._dtype.itemsize
        edges = self._offsets_of(offsets, np.arange(sequences.start, sequences.stop + 1))
        self._require(
            edges[0] % self._dtype.itemsize == 0 and sizes.min() >= 0 and np.array_equal(np.diff(edges), sizes),
            f"its offsets and lengths disagree{where}",
        )
        heads = heads[documents.start : documents.stop + 1]
        self._require(
            heads[0] >= 0 and heads[-1] <= self.sequences and np.all(heads[:-1] <= heads[1:]),
            f"its documents are out of order{where}",
        )

    def _offsets_of(self, offsets: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        """One past the last sequence stands for the end of the file."""
        return np.where(sequences < self.sequences, offsets[np.minimum(sequences, self.sequences - 1)], self._bin.size)

    def _check_ends(self) -> None:
        lengths, offsets, documents = self._tables()
        self._require(
            documents[0] == 0 and documents[-1] == self.sequences,
            f"its documents cover sequences {documents[0]} to {documents[-1]}, not 0 to {self.sequences}",
        )
        end = 0
        if self.sequences:
            self._require(offsets[0] == 0, f"its first offset is {offsets[0]}, not 0")
            end = int(offsets[-1]) + int(lengths[-1]) * self._dtype.itemsize
        if end != self._bin.size or end % self._dtype.itemsize:
            raise Refusal(
                f"{self.path} has {self._bin.size} bytes, but {self._index.path} describes {end} bytes of "
                f"{self._dtype.name}: one is damaged, or they are not a pair. Copy or build both again."
            )

    def _require(self, holds: bool | np.bool_, fault: str) -> None:
        if not holds:
            raise Refusal(f"{self._index.path} is damaged or not a Megatron index: {fault}. Copy or build it again.")

    def _map(self, file: _File, start: int, stop: int, *, ahead: bool = False, scan: bool = False) -> memoryview:
        """Maps bytes `[start, stop)`. They are unmapped when the last reference to them goes."""
        path, aligned = file.path, start - start % mmap.ALLOCATIONGRANULARITY
        try:
            with open(path, "rb", buffering=0) as opened:
                now = os.fstat(opened.fileno())
                if now.st_size != file.size:
                    raise Refusal(
                        f"{path} changed under the run, from {file.size} to {now.st_size} bytes. Restore it and resume."
                    )
                if now.st_mtime_ns != file.changed and not self.checksums:
                    raise Refusal(
                        f"{path} was written or touched under the run, and has no checksums to tell which. Restore it "
                        f"if it has changed, run `ithaca checksum {self.prefix}`, and resume."
                    )
                mapped = mmap.mmap(opened.fileno(), stop - aligned, access=mmap.ACCESS_READ, offset=aligned)
        except OSError as error:
            raise Refusal(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from None
        if not scan:
            mapped.madvise(mmap.MADV_RANDOM)  # Otherwise the kernel reads megabytes around each page.
        if ahead:
            mapped.madvise(mmap.MADV_WILLNEED)
        return memoryview(mapped)[start - aligned :]


class IndexedWriter:
    """`index` must be open for reading too: the offsets are worked out from the lengths written there."""

    def __init__(self, tokens: IO[bytes], index: IO[bytes], dtype: DTypeLike) -> None:
        self._tokens, self._index, self._dtype = tokens, index, np.dtype(dtype)
        codes = {known: code for code, known in DTYPES.items()}
        if self._dtype not in codes:
            raise ValueError(f"Megatron files hold {', '.join(known.name for known in codes)}, not {self._dtype}")
        self._code, self._documents, self._unfinished = codes[self._dtype], 0, 0
        index.write(bytes(HEADER.size))

    def add(self, ids: np.ndarray, ends: ArrayLike) -> np.ndarray:
        """Appends tokens, among which documents end at the offsets `ends`. Returns those documents' lengths."""
        stored = ids.astype(self._dtype)
        if not np.array_equal(stored, ids):
            raise ValueError(f"document {self._documents} has ids that {self._dtype} cannot hold")
        edges = np.concatenate([[-self._unfinished], ends]).astype(np.int64)
        lengths, self._unfinished = np.diff(edges), ids.size - int(edges[-1])
        if lengths.max(initial=self._unfinished) > MAX_LENGTH:
            raise Refusal(f"A document has over {MAX_LENGTH:,} tokens, more than a Megatron index holds. Split it.")
        self._tokens.write(stored.tobytes())
        self._index.write(lengths.astype("<i4").tobytes())
        self._documents += len(lengths)
        return lengths

    def finish(self) -> None:
        index, count, offset = self._index, self._documents, 0
        for start in range(0, count, ENTRIES_WRITTEN_AT_ONCE):
            index.seek(HEADER.size + 4 * start)
            lengths = np.frombuffer(index.read(4 * min(ENTRIES_WRITTEN_AT_ONCE, count - start)), "<i4")
            sizes = lengths.astype("<i8") * self._dtype.itemsize
            index.seek(HEADER.size + 4 * count + 8 * start)
            index.write((offset + np.cumsum(sizes) - sizes).tobytes())
            offset += int(sizes.sum())
        for start in range(0, count + 1, ENTRIES_WRITTEN_AT_ONCE):
            index.write(np.arange(start, min(start + ENTRIES_WRITTEN_AT_ONCE, count + 1), dtype="<i8").tobytes())
        index.seek(0)
        index.write(HEADER.pack(MAGIC, 1, self._code, count, count + 1))


def write_indexed(prefix: str | Path, documents: Iterable[ArrayLike], dtype: DTypeLike = np.int32) -> None:
    """Writes `PREFIX.bin` and `PREFIX.idx`, with one sequence a document. No EOS is added."""
    Path(f"{prefix}{CHECKSUMS}").unlink(missing_ok=True)  # They would describe the files that these replace.
    with open(f"{prefix}.bin", "wb") as tokens, open(f"{prefix}.idx", "w+b") as index:
        writer = IndexedWriter(tokens, index, dtype)
        for document in map(np.asarray, documents):
            writer.add(document, [document.size])
        writer.finish()
