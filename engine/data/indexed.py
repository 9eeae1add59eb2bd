"""Reads Megatron's token files: `.bin` holds the ids, and `.idx` cuts them into sequences and documents."""

import struct
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ...parallel_state.errors import Refusal
from ..storage.locations import in_bucket
from .checksums import CHECKSUMS, Checksums, blocks_in, checksums_of_chunks
from .listing import Listing, Stamp
from .stored_files import BLOCK, CHUNK, StoredFile, Table, entries, search, stored_file
from .vocabulary import Vocabulary

MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")  # It holds the magic, the version, the dtype's code and the lengths of the tables.
DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
MAX_EMPTY = 2**22  # This many empty sequences or documents in one read bound what a damaged index makes us allocate.
SCAN_SEQUENCES = 4096  # More are read with read-ahead: on a network disk, a fault for each page would take hours.

# The tables hold each sequence's length in tokens, each sequence's offset in bytes, and each document's first sequence.
Tables = Sequence[Table]
# These are the pair's stamps, its header, and the stamp and total of its checksums. They can go to other ranks.
Facts = tuple[tuple[int, int, str], tuple[int, int, str], bytes, tuple[tuple[int, int, str], int] | None]


def table_starts(sequences: int) -> tuple[int, int, int]:
    """Returns where an index has its lengths, which are int32, and its offsets and its documents, which are int64."""
    offsets_at = HEADER.size + 4 * sequences
    return HEADER.size, offsets_at, offsets_at + 8 * sequences


def index_bytes(sequences: int, documents: int) -> int:
    return table_starts(sequences)[-1] + 8 * (documents + 1)


class IndexedShard:
    """Reads one `.bin`/`.idx` pair, on a disk or in a bucket."""

    origins = ()

    def __init__(self, prefix: str, listing: Listing | None = None, facts: Facts | None = None) -> None:
        """With the `facts` of a rank that has opened and checked the pair, no file is touched."""
        self.prefix, self.path, listing = prefix, f"{prefix}.bin", listing or Listing()
        stamps = [Stamp(*stamp) for stamp in facts[:2]] if facts else stamps_of(prefix, listing)
        self._bin, self._index = stored_file(self.path, stamps[0]), stored_file(f"{prefix}.idx", stamps[1])
        self.stored_bytes, self.changed = self._bin.size + self._index.size, max(it.changed_ns for it in stamps)
        self.checksums: Checksums | None = None
        """If there are any, all that is read must match them. Otherwise the files' times must stay the same."""
        self.is_prepared = False
        """It is set if `ithaca prepare` wrote the pair, and so gave each document one sequence."""
        self._require(self._index.size >= HEADER.size, f"its {self._index.size} bytes do not hold a header")
        self._header = facts[2] if facts else bytes(self._index.read(0, HEADER.size))
        self._dtype, self.sequences, self.documents = self._parse_header()
        self.size = self._bin.size // self._dtype.itemsize
        if not facts:
            self._check_ends()
            if listing.has(prefix + CHECKSUMS):
                self.check_with(Checksums.stored(prefix, (self._bin.size, self._index.size), listing))
        elif facts[3]:
            self.check_with(Checksums(prefix, facts[3][1], stored_file(prefix + CHECKSUMS, Stamp(*facts[3][0]))))

    def facts(self) -> Facts:
        checksums = self.checksums
        stored = (checksums.file.stamp[:], checksums.total) if checksums and checksums.file else None
        return self._bin.stamp[:], self._index.stamp[:], self._header, stored

    def check_with(self, checksums: Checksums) -> None:
        self.checksums = checksums
        self._bin.expect_checksums()
        self._index.expect_checksums()

    def bounds(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        """Returns the number of the first document that tokens `[start, stop)` touch, and the bounds of all those."""
        width, where = self._dtype.itemsize, f" near token {start}"
        _, offsets, documents = tables = self._tables()
        head = first = search(offsets, start * width, 1, self.sequences, self._bin.size) - 1
        tail = end = search(offsets, stop * width - 1, first + 1, self.sequences, self._bin.size)
        if not self._needs_only_offsets:
            head = search(documents, first, 1, self.documents, self.sequences) - 1
            tail = search(documents, end - 1, head + 1, self.documents, self.sequences)
            # One more entry is checked on each side, because a search can step over the entry that is out of order.
            self._check(tables, range(first, end), range(max(head - 1, 0), tail + 1), stop - start, where)
        bounds = self._checked_bounds(tables, head, tail)
        self._require(
            0 <= bounds[0] <= start < bounds[1] and bounds[-2] < stop <= bounds[-1] <= self.size,
            f"its offsets are wrong{where}",
        )
        return head, bounds

    def document_bounds(self, first: int, end: int) -> np.ndarray:
        """Returns the bounds of documents `[first, end)`."""
        tables, where = self._tables(), f" near document {first}"
        if not self._needs_only_offsets:
            low, high = entries(tables[2], np.array([first, end])).tolist()
            self._require(0 <= low <= high <= self.sequences, f"its documents are out of order{where}")
            self._check(tables, range(low, high), range(first, end), self.size, where)
        bounds = self._checked_bounds(tables, first, end)
        self._require(0 <= bounds[0] <= bounds[-1] <= self.size, f"its offsets are wrong{where}")
        return bounds

    def document_lengths(self, first: int, end: int) -> np.ndarray:
        """Returns the lengths of documents `[first, end)`, from as few of the tables as tell them."""
        if self._needs_only_offsets:
            return self.sequence_lengths(first, end)
        if self.sequences == self.documents:
            heads = self._entries(table_starts(self.sequences)[-1], "<i8", first, end + 1)
            if np.array_equal(heads, np.arange(first, end + 1)):
                lengths, (start, stop) = self.sequence_lengths(first, end), self.sequence_starts([first, end])
                agree = lengths.min(initial=0) >= 0 and lengths.sum(dtype=np.int64) == stop - start
                self._require(agree, f"its offsets and lengths disagree between documents {first} and {end}")
                return lengths
        return np.diff(self.document_bounds(first, end))

    def tokens(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        return np.frombuffer(self._read(self._bin, start * width, stop * width), self._dtype).astype(np.int64)

    def read(self, start: int, stop: int, vocabulary: Vocabulary) -> tuple[np.ndarray, bool]:
        vocabulary.check(ids := self.tokens(start, stop), self.path, start)
        return ids, True

    def sequence_lengths(self, first: int, end: int) -> np.ndarray:
        return self._entries(HEADER.size, "<i4", first, end)

    def sequence_starts(self, sequences: ArrayLike) -> np.ndarray:
        """Returns the offset of each sequence's first token. One past the last sequence gives the size."""
        return self._offsets_of(self._tables()[1], np.asarray(sequences)) // self._dtype.itemsize

    def check_whole_index(self) -> None:
        self._check(self._tables(), range(self.sequences), range(self.documents), self.size, "")
        self._verify(self._index, 0, self._index.size)

    def verify_whole(self, tick: Callable[[], None] = lambda: None) -> None:
        for file in self._bin, self._index:
            for start in range(0, file.size, CHUNK):
                self._verify(file, start, min(start + CHUNK, file.size))
                tick()

    def compute_checksums(self, tick: Callable[[], None] = lambda: None) -> bytes:
        """Reads both files whole, and returns the content of `PREFIX.checksums`."""
        return checksums_of_chunks(self._bin.chunks(tick), self._index.chunks(tick))

    @property
    def _needs_only_offsets(self) -> bool:
        """The other tables then add nothing, and in a bucket each would cost a request for every sample."""
        return self.is_prepared and self.sequences == self.documents and bool(self.checksums and self.checksums.file)

    def _checked_bounds(self, tables: Tables, first: int, end: int) -> np.ndarray:
        _, offsets_at, documents_at = table_starts(self.sequences)
        heads = np.arange(first, end + 1) if self._needs_only_offsets else tables[2][first : end + 1]
        self._verify(self._index, offsets_at + 8 * int(heads[0]), offsets_at + 8 * int(heads[-1]) + 8)
        if not self._needs_only_offsets:
            self._verify(self._index, documents_at + 8 * first, documents_at + 8 * end + 8)
        return self._offsets_of(tables[1], heads) // self._dtype.itemsize

    def _entries(self, table_at: int, dtype: str, first: int, end: int) -> np.ndarray:
        """The copy is aligned, which makes arithmetic on it several times as fast."""
        width = np.dtype(dtype).itemsize
        return np.frombuffer(self._read(self._index, table_at + first * width, table_at + end * width), dtype).copy()

    def _verify(self, file: StoredFile, start: int, stop: int) -> None:
        for at in range(start, stop, CHUNK) if self.checksums else ():
            self._read(file, at, min(at + CHUNK, stop))

    def _read(self, file: StoredFile, start: int, stop: int) -> memoryview:
        if not self.checksums:
            return file.read(start, stop)
        low = start - start % BLOCK
        blocks = file.read(low, min(blocks_in(stop) * BLOCK, file.size))
        self.checksums.check(file.path, blocks, low, 0 if file is self._bin else blocks_in(self._bin.size))
        return blocks[start - low : stop - low]

    def _tables(self, scan: bool = False) -> Tables:
        shapes = [(self.sequences, "<i4"), (self.sequences, "<i8"), (self.documents + 1, "<i8")]
        return self._index.tables(HEADER.size, shapes, scan)

    def _parse_header(self) -> tuple[np.dtype, int, int]:
        """Returns the tokens' dtype, and the numbers of sequences and of documents."""
        magic, version, code, sequences, heads = HEADER.unpack(self._header)
        self._require(magic == MAGIC, f"it starts with {magic!r}, not {MAGIC!r}")
        self._require(version == 1, f"its version is {version}, not 1")
        self._require(code in DTYPES, f"its dtype code {code} is not that of an integer type")
        expected = index_bytes(sequences, heads - 1)
        self._require(
            heads > 0 and self._index.size == expected,
            f"it has {self._index.size} bytes and a header that counts {sequences} sequences and "
            f"{heads - 1} documents, which take {expected}",
        )
        return DTYPES[code], sequences, heads - 1

    def _check(self, tables: Tables, sequences: range, documents: range, tokens: int, where: str) -> None:
        self._require(
            max(len(sequences), len(documents)) <= tokens + MAX_EMPTY,
            f"it has over {MAX_EMPTY} empty sequences or documents{where}",
        )
        lengths, offsets, heads = self._tables(scan=True) if len(sequences) > SCAN_SEQUENCES else tables
        sizes = lengths[sequences.start : sequences.stop].astype(np.int64) * self._dtype.itemsize
        edges = self._offsets_of(offsets, np.arange(sequences.start, sequences.stop + 1))
        self._require(
            edges[0] % self._dtype.itemsize == 0
            and sizes.min(initial=0) >= 0
            and np.array_equal(np.diff(edges), sizes),
            f"its offsets and lengths disagree{where}",
        )
        heads = heads[documents.start : documents.stop + 1]
        self._require(
            heads[0] >= 0 and heads[-1] <= self.sequences and np.all(heads[:-1] <= heads[1:]),
            f"its documents are out of order{where}",
        )

    def _offsets_of(self, offsets: Table, sequences: np.ndarray) -> np.ndarray:
        """One past the last sequence stands for the end of the file."""
        found = entries(offsets, np.minimum(sequences, self.sequences - 1))
        return np.where(sequences < self.sequences, found, self._bin.size)

    def _check_ends(self) -> None:
        lengths, offsets, documents = self._tables()
        (first,), (last,) = documents[:1], documents[-1:]
        self._require(
            first == 0 and last == self.sequences,
            f"its documents cover sequences {first} to {last}, not 0 to {self.sequences}",
        )
        end = 0
        if self.sequences:
            (start,), (last_start,), (last_length,) = offsets[:1], offsets[-1:], lengths[-1:]
            self._require(start == 0, f"its first offset is {start}, not 0")
            end = int(last_start) + int(last_length) * self._dtype.itemsize
        if end != self._bin.size or end % self._dtype.itemsize:
            raise Refusal(
                f"{self.path} has {self._bin.size} bytes, but {self._index.path} describes {end} bytes of "
                f"{self._dtype.name}: one is damaged, or they are not a pair. Copy or build both again."
            )

    def _require(self, holds: bool | np.bool_, fault: str) -> None:
        if not holds:
            raise Refusal(f"{self._index.path} is damaged or not a Megatron index: {fault}. Copy or build it again.")


def stamps_of(prefix: str, listing: Listing) -> list[Stamp]:
    """Returns those of the `.bin` and the `.idx`."""
    if in_bucket(prefix):
        listing.starting(f"{prefix}.")  # One request then serves all of its files.
    stamps = []
    for path in f"{prefix}.bin", f"{prefix}.idx":
        if not (stamp := listing.stamp(path)):
            raise Refusal(f"{path} is missing. A Megatron corpus is a pair of files, PREFIX.bin and PREFIX.idx.")
        stamps.append(stamp)
    return stamps
