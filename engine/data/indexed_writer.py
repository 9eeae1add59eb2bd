"""Writes Megatron's token files, whose format `indexed.py` has."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...parallel_state.errors import Refusal
from .checksums import CHECKSUMS
from .indexed import DTYPES, HEADER, MAGIC, table_starts

ENTRIES_WRITTEN_AT_ONCE = 2**16
MAX_LENGTH = 2**31 - 1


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
        lengths_at, offsets_at, _ = table_starts(count)
        for start in range(0, count, ENTRIES_WRITTEN_AT_ONCE):
            index.seek(lengths_at + 4 * start)
            lengths = np.frombuffer(index.read(4 * min(ENTRIES_WRITTEN_AT_ONCE, count - start)), "<i4")
            sizes = lengths.astype("<i8") * self._dtype.itemsize
            index.seek(offsets_at + 8 * start)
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
