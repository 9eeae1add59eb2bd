"""Reads ranges of a token file, on a disk or in a bucket, as long as it is the version that start-up saw."""

import errno
import mmap
import os
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from ...parallel_state.errors import Refusal
from ..storage.bucket_path import BucketPath
from ..storage.locations import in_bucket
from ..storage.page_cache import PageCache
from ..storage.threads import concurrently
from .listing import Stamp, refusing

BLOCK = 2**16  # A checksum covers this many bytes.
CHUNK = 2**23  # A whole file is read in pieces of this size.
PAGE = 2**13
CLOCK_LAG_NS = 2 * 10**9  # A file system may round a time down by this much.
GUESSES = 4  # After this many guesses, a search of a table in a bucket halves what is left.

pages = PageCache()  # All sources share it, so that its bound holds for the process.


class StoredFile(ABC):
    def __init__(self, path: str, stamp: Stamp) -> None:
        self.path, self.stamp, self.size = path, stamp, stamp.size
        self.may_be_touched = False
        """If set, a change of its time on a disk is no error."""
        self.page_bytes = PAGE
        """An object in a bucket is fetched, and cached, in pages of this size."""

    def expect_checksums(self) -> None:
        """The caller will read whole blocks, and check each one."""
        self.may_be_touched, self.page_bytes = True, BLOCK

    @abstractmethod
    def read(self, start: int, stop: int) -> memoryview:
        """Returns bytes `[start, stop)`, which must lie in the file. Any thread may call it."""

    @abstractmethod
    def tables(self, start: int, shapes: list[tuple[int, str]], scan: bool = False) -> list["Table"]:
        """Presents the tables that lie end to end from `start`, each with its length and dtype, and reads nothing."""

    def chunks(self, tick: Callable[[], None]) -> Iterator[memoryview]:
        for start in range(0, self.size, CHUNK):
            yield self.read(start, min(start + CHUNK, self.size))
            tick()


class DiskFile(StoredFile):
    """It is mapped for one read at a time.

    So any number of shards keeps none open, resident memory does not grow with what was read, and a file that has
    shrunk since start-up is an error message instead of a bus error.
    """

    def __init__(self, path: str, stamp: Stamp) -> None:
        super().__init__(path, stamp)
        self._opened_ns = time.time_ns() - CLOCK_LAG_NS

    def read(self, start: int, stop: int) -> memoryview:
        return self._map(start, stop, mmap.MADV_RANDOM, mmap.MADV_WILLNEED)

    def tables(self, start: int, shapes: list[tuple[int, str]], scan: bool = False) -> list["Table"]:
        # Without the advice, the kernel reads megabytes around each page.
        content, tables = self._map(start, self.size, *[mmap.MADV_RANDOM] * (not scan)), []
        for count, dtype in shapes:
            tables.append(np.frombuffer(content, dtype, count))
            content = content[tables[-1].nbytes :]
        return tables

    def _map(self, start: int, stop: int, *advice: int) -> memoryview:
        """The bytes are unmapped when the last reference to them goes."""
        path, aligned = self.path, start - start % mmap.ALLOCATIONGRANULARITY
        if start == stop:
            return memoryview(b"")
        with refusing("read", path), open(path, "rb", buffering=0) as opened:
            now = os.fstat(opened.fileno())
            if now.st_size != self.size:
                raise Refusal(
                    f"{path} changed under the run, from {self.size} to {now.st_size} bytes. Restore it and resume."
                )
            # The stamp may be from another node, whose own copy of the file has another time.
            is_touched = now.st_mtime_ns != self.stamp.changed_ns and now.st_ctime_ns >= self._opened_ns
            if is_touched and not self.may_be_touched:
                raise Refusal(
                    f"{path} was written or touched under the run, and has no checksums to tell which. Restore it "
                    f"if it has changed, run `ithaca checksum {os.path.splitext(path)[0]}`, and resume."
                )
            mapped = mmap.mmap(opened.fileno(), stop - aligned, access=mmap.ACCESS_READ, offset=aligned)
        for each in advice:
            mapped.madvise(each)
        return memoryview(mapped)[start - aligned :]


class BucketFile(StoredFile):
    """Every request names the ETag, so no byte of another version is ever returned."""

    def __init__(self, path: str, stamp: Stamp) -> None:
        super().__init__(path, stamp)
        bucket, _, key = path.removeprefix("s3://").partition("/")
        self._object = BucketPath(bucket, key)

    def read(self, start: int, stop: int) -> memoryview:
        with refusing("read", self.path):
            try:
                return memoryview(pages.read(self._object, self.stamp.etag, start, stop, self.page_bytes))
            except OSError as error:
                if error.errno not in (errno.ESTALE, errno.ENOENT):
                    raise
                fate = "replaced" if error.errno == errno.ESTALE else "deleted"
                raise Refusal(f"{self.path} was {fate} under the run. Restore it and resume.") from None

    def tables(self, start: int, shapes: list[tuple[int, str]], scan: bool = False) -> list["Table"]:
        tables = []
        for count, dtype in shapes:
            tables.append(BucketTable(self, start, count, dtype))
            start += count * np.dtype(dtype).itemsize
        return tables


class BucketTable:
    """Stands for an array in an object, and fetches the entries that are asked for."""

    def __init__(self, file: BucketFile, start: int, count: int, dtype: DTypeLike) -> None:
        self._file, self._start, self._count, self._dtype = file, start, count, np.dtype(dtype)

    def __getitem__(self, index: slice) -> np.ndarray:
        (first, end, _), width = index.indices(self._count), self._dtype.itemsize
        content = self._file.read(self._start + first * width, self._start + max(first, end) * width)
        return np.frombuffer(content, self._dtype)

    def search(self, value: int, low: int, high: int, top: int) -> int:
        """Each look costs a request, so it guesses the place from the values, as in a telephone book."""
        below, above, (last, last_value) = 0, top + 1, (0, 0)
        slope, guesses = self._count / (top + 1), 0
        while low < high:
            guess = last + int((value - last_value) * slope) if guesses < GUESSES else (low + high) // 2
            first, end = self._page_around(min(max(guess, low), high - 1))
            first, end, guesses = max(first, low), min(end, high), guesses + 1
            entries = self[first:end]
            if entries[0] > value:
                high, above = last, last_value = first, int(entries[0])
            elif entries[-1] <= value:
                low, below = end, int(entries[-1])
                last, last_value = end - 1, below
            else:
                return first + bisect_right(entries, value)
            slope = (high - low + 1) / max(above - below, 1)
        return low

    def _page_around(self, entry: int) -> tuple[int, int]:
        """Returns the range of the entries that lie wholly in the same page, or else that of the entry alone."""
        width, size = self._dtype.itemsize, self._file.page_bytes
        page = (self._start + entry * width) // size * size - self._start
        first, end = -(-page // width), (page + size) // width
        return (first, end) if entry < end else (entry, entry + 1)


Table = np.ndarray | BucketTable


def stored_file(path: str, stamp: Stamp) -> StoredFile:
    return (BucketFile if in_bucket(path) else DiskFile)(path, stamp)


def search(table: Table, value: int, low: int, high: int, top: int) -> int:
    """Returns what `bisect_right` does, for a table that rises from 0 to about `top`."""
    if isinstance(table, BucketTable):
        return table.search(value, low, high, top)
    return bisect_right(table, value, low, high)  # The tables are unaligned, so np.searchsorted would copy them whole.


def entries(table: Table, numbers: np.ndarray) -> np.ndarray:
    """Returns `table[numbers]`. From a bucket, each cluster of them is fetched in one piece."""
    if isinstance(table, np.ndarray):
        return table[numbers]
    distinct, places = np.unique(numbers, return_inverse=True)
    clusters = np.split(distinct, np.flatnonzero(np.diff(distinct) > PAGE // 8) + 1)
    found = concurrently(lambda each: table[int(each[0]) : int(each[-1]) + 1][each - each[0]], clusters)
    return np.concatenate(found)[places].reshape(np.shape(numbers))
