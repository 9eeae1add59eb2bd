"""Selects the documents of `min_tokens` or more, without keeping an entry for each.

The order of samples depends on how many tokens they have in all, so a start needs the length of every document. The
ranks divide that scan, and share one count for each run of documents. A sample's run is read again when it is needed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...parallel_state.errors import Refusal
from .counts_cache import load_counts, store_counts
from .division import Division
from .indexed import IndexedShard
from .shards import Found, ShardSlice

RUN_SEQUENCES = 2**13  # A run has about this many sequences, which are documents unless those are split into sentences.
RUN_TOKENS = 2**24  # In a shard without an index, a run has the documents that begin within this many tokens.
RUNS_A_SCAN = 128  # One thread of one rank scans this many runs at a time.
SCAN_THREADS = 4  # Even from a disk, one thread would leave it idle while it counts.
CACHED_DOCUMENTS = 2**26  # A scan of fewer takes moments, and its counts are not kept for later starts.


class Selection(NamedTuple):
    """Asks for the documents in these slices that have `shortest` tokens or more."""

    slices: Sequence[ShardSlice]
    shortest: int


class LongDocuments:
    """Lays end to end the long documents of a slice. `counts` has their number, and then their tokens in each run."""

    def __init__(self, part: ShardSlice, shortest: int, counts: np.ndarray) -> None:
        self._part, self._shortest, self._totals = part, shortest, np.cumsum(counts) - counts[0]
        self.size, self.documents = int(self._totals[-1]), int(counts[0])

    def find(self, low: int, high: int) -> Found:
        first, end = np.searchsorted(self._totals, low, "right") - 1, np.searchsorted(self._totals, high)
        runs = first + np.flatnonzero(np.diff(self._totals[first : end + 1]))
        numbers, heads, ends = np.concatenate([self._checked(run) for run in runs.tolist()], 1)
        totals = self._totals[first] + np.cumsum(ends - heads)
        kept = slice(np.searchsorted(totals, low, "right"), np.searchsorted(totals, high) + 1)
        heads, ends, shift = heads[kept], ends[kept], (ends - totals)[kept]
        starts, stops = np.maximum(heads, low + shift), np.minimum(ends, high + shift)
        return Found(self._part.shard, numbers[kept], heads, ends, starts, stops)

    def _checked(self, run: int) -> np.ndarray:
        _, heads, ends = found = _long_in_run(self._part, self._shortest, run)
        if (ends - heads).sum() != self._totals[run + 1] - self._totals[run]:
            raise Refusal(f"The index of {self._part.shard.path} changed under the run. Restore it and resume.")
        return found


def long_documents(selections: Sequence[Selection], division: Division) -> list[list[LongDocuments]]:
    """Returns a part for each slice of each selection. All ranks call it together."""
    if not selections:
        return []
    is_large = sum(part.documents for selection in selections for part in selection.slices) >= CACHED_DOCUMENTS
    keys = [_key(selection) if is_large else None for selection in selections]
    cached = division.lead(lambda: [load_counts(key) if key else None for key in keys])
    scanned = iter(_scanned([it for it, counts in zip(selections, cached, strict=True) if counts is None], division))
    contents = [next(scanned) if counts is None else counts for counts in cached]
    if fresh := {key: new for key, old, new in zip(keys, cached, contents, strict=True) if key and old is None}:
        division.lead(lambda: store_counts(fresh))
    return list(map(_parts, selections, contents))


def _scanned(selections: Sequence[Selection], division: Division) -> list[bytes]:
    """Returns each selection's counts, slice after slice."""
    scans = [
        (part, shortest, first)
        for slices, shortest in selections
        for part in slices
        for first in range(0, _runs(part), RUNS_A_SCAN)
    ]
    results = iter(division.map(lambda scan: _scan(*scan), scans, max(division.threads, SCAN_THREADS)))

    def of_slice(part: ShardSlice) -> bytes:
        own = [next(results) for _ in range(0, _runs(part), RUNS_A_SCAN)]
        return np.array(sum(documents for documents, _ in own), "<i8").tobytes() + b"".join(it for _, it in own)

    return [b"".join(map(of_slice, selection.slices)) for selection in selections]


def _scan(part: ShardSlice, shortest: int, first_run: int) -> tuple[int, bytes]:
    """Returns the number of long documents in some runs, and their tokens in each run."""
    runs = range(_runs(part))[first_run : first_run + RUNS_A_SCAN]
    if not isinstance(shard := part.shard, IndexedShard):
        lengths = [ends - heads for _, heads, ends in (_long_in_run(part, shortest, run) for run in runs)]
        return sum(map(len, lengths)), np.array([each.sum() for each in lengths], "<i8").tobytes()
    numbers = _documents_in(part, shard, runs)
    long = np.flatnonzero((lengths := shard.document_lengths(numbers.start, numbers.stop)) >= shortest)
    return len(long), np.bincount(long // _run_documents(shard), lengths[long], len(runs)).astype("<i8").tobytes()


def _long_in_run(part: ShardSlice, shortest: int, run: int) -> np.ndarray:
    """Returns three rows: the numbers of a run's long documents, their heads and their ends."""
    if isinstance(shard := part.shard, IndexedShard):
        numbers, start = _documents_in(part, shard, range(run, run + 1)), 0
        first, bounds = numbers.start, shard.document_bounds(numbers.start, numbers.stop)
    else:
        start = part.start + run * RUN_TOKENS
        first, bounds = shard.bounds(start, min(start + RUN_TOKENS, part.start + part.size))
    long = np.flatnonzero((np.diff(bounds) >= shortest) & (bounds[:-1] >= start))
    return np.stack([first + long, bounds[long], bounds[long + 1]])


def _parts(selection: Selection, content: bytes) -> list[LongDocuments]:
    counts = np.split(np.frombuffer(content, "<i8"), np.cumsum([1 + _runs(part) for part in selection.slices])[:-1])
    return [LongDocuments(part, selection.shortest, own) for part, own in zip(selection.slices, counts, strict=True)]


def _key(selection: Selection) -> str | None:
    """Describes all that the counts depend on. Only token files have a version to tell that by."""
    described: list[object] = [RUN_SEQUENCES, selection.shortest]
    for part in selection.slices:
        if not isinstance(part.shard, IndexedShard):
            return None
        described.append((part.shard.prefix, part.shard.facts(), part.first_document, part.documents))
    return repr(described)


def _runs(part: ShardSlice) -> int:
    if isinstance(part.shard, IndexedShard):
        return -(-part.documents // _run_documents(part.shard))
    return -(-part.size // RUN_TOKENS)


def _run_documents(shard: IndexedShard) -> int:
    return max(1, RUN_SEQUENCES * shard.documents // max(shard.sequences, shard.documents))


def _documents_in(part: ShardSlice, shard: IndexedShard, runs: range) -> range:
    """Returns the numbers, in the shard, of the documents in some runs of a slice."""
    each = _run_documents(shard)
    return range(part.first_document, part.first_document + part.documents)[runs.start * each : runs.stop * each]
