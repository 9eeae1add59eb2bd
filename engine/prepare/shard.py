"""Writes one shard's tokens with their index, their checksums and their record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from ..data import checksums
from ..data.indexed_writer import IndexedWriter
from ..data.prepared import Prepared
from .inputs import InputReader
from .output import SUFFIXES, staged
from .report import progress_bar


class ShardWriter:
    """It counts in `record` what it is given."""

    def __init__(self, files: list[IO[bytes]], dtype: DTypeLike, record: Prepared, show: Callable[[int], None]) -> None:
        *self.further_files, self._record_file, self._checksums, self._tokens, self._index = files
        self._writer, self._record, self._show = IndexedWriter(self._tokens, self._index, dtype), record, show
        self._written = 0

    def add(self, ids: np.ndarray, ends: np.ndarray) -> None:
        """Appends tokens, among which documents end at the offsets `ends`. One that is not learned is `~id`."""
        record, lengths = self._record, self._writer.add(ids, ends)
        powers = np.frexp(lengths)[1] - 1
        record.documents = (np.bincount(powers, minlength=32) + record.documents).tolist()
        record.tokens = (np.bincount(powers, lengths, minlength=32).astype(np.int64) + record.tokens).tolist()
        record.longest = int(lengths.max(initial=record.longest))
        record.largest_id = max(int(ids.max(initial=record.largest_id)), ~int(ids.min(initial=0)))
        self._written += len(ids)
        self._show(self._written)

    def finish(self) -> int:
        """Returns the total of the checksums."""
        self._writer.finish()
        self._record.bin_bytes = self._tokens.tell()
        self._checksums.write(content := checksums.checksums_of(self._tokens, self._index))
        return checksums.HEADER.unpack_from(content)[-1]

    def write_record(self) -> None:
        self._record_file.write(self._record.model_dump_json().encode() + b"\n")


@contextmanager
def writing_shard(
    prefix: str, dtype: DTypeLike, record: Prepared, reader: InputReader, further_suffixes: tuple[str, ...] = ()
) -> Iterator[ShardWriter]:
    """The block must `finish` the writer. The record is written as the block leaves it."""
    with staged(prefix, (*further_suffixes, *SUFFIXES)) as files, progress_bar(reader.total) as show:
        yield (writer := ShardWriter(files, dtype, record, lambda tokens: show(reader.done(), tokens)))
        writer.write_record()
