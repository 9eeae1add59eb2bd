"""Defines the parts that a source is made of: a shard, a slice of one, or the long documents of a slice."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...parallel_state.errors import Refusal
from .indexed import IndexedShard
from .vocabulary import Vocabulary

RUN_TOKENS = 2**24  # Long documents are counted in runs of this size, and found again by reading the run's index.


class BoundedShard(ABC):
    """Such a shard keeps its documents' bounds in memory."""

    path: str
    edges: np.ndarray
    """The bounds go from 0 to the size."""
    origins: Sequence[tuple[str, int]] = ()
    """Gives each document's file and record, if they are not `path` and the document's number."""

    @property
    def size(self) -> int:
        return int(self.edges[-1])

    @property
    def documents(self) -> int:
        return len(self.edges) - 1

    def bounds(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        first = int(np.searchsorted(self.edges, start, "right")) - 1
        return first, self.edges[first : np.searchsorted(self.edges, stop) + 1]

    @abstractmethod
    def read(self, start: int, stop: int, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray | bool]:
        """Returns the checked ids, and which of them are learned."""


@dataclass
class MemoryShard(BoundedShard):
    """Holds text that was tokenised at start-up."""

    path: str
    ids: np.ndarray
    edges: np.ndarray

    def read(self, start: int, stop: int, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray | bool]:
        vocabulary.check(ids := self.ids[start:stop].astype(np.int64), self.path, start, self.ids)
        return ids, True


Shard = IndexedShard | BoundedShard


class Found(NamedTuple):
    """Lists documents of a shard, none empty. Each spans `[head, end)`, of which `[start, stop)` is wanted."""

    shard: Shard
    numbers: np.ndarray
    heads: np.ndarray
    ends: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class ShardSlice:
    """Selects tokens `[start, stop)` of a shard, which are whole documents."""

    def __init__(self, shard: Shard, start: int, stop: int) -> None:
        self.shard, self.start, self.size = shard, start, stop - start
        self.documents = self._documents_before(stop) - self._documents_before(start)

    def find(self, low: int, high: int) -> Found:
        """Finds tokens `[low, high)`, counted from the slice's start."""
        low, high = self.start + low, self.start + high
        first, bounds = self.shard.bounds(low, high)
        full = np.flatnonzero(np.diff(bounds))
        heads, ends = bounds[full], bounds[full + 1]
        return Found(self.shard, first + full, heads, ends, np.maximum(heads, low), np.minimum(ends, high))

    def runs(self) -> Iterator["ShardSlice"]:
        start, end = self.start, self.start + self.size
        while start < end:
            stop = document_at(self.shard, min(start + RUN_TOKENS, end) - 1).stop
            yield ShardSlice(self.shard, start, stop)
            start = stop

    def _documents_before(self, edge: int) -> int:
        if 0 < edge < self.shard.size:
            return self.shard.bounds(edge, edge + 1)[0]
        return self.shard.documents if edge else 0


class LongDocuments:
    """Lays end to end the documents of a slice that have `shortest` tokens or more. It keeps no entry for each."""

    def __init__(self, part: ShardSlice, shortest: int) -> None:
        self._part, self._shortest = part, shortest
        _, heads, ends = self._select()
        self.size, self.documents = int((ends - heads).sum()), len(heads)

    def find(self, low: int, high: int) -> Found:
        shard, (numbers, heads, ends) = self._part.shard, self._select()
        totals = np.cumsum(ends - heads)
        if totals[-1:].sum() != self.size:
            raise Refusal(f"The index of {shard.path} changed under the run. Restore it and resume.")
        kept = slice(np.searchsorted(totals, low, "right"), np.searchsorted(totals, high) + 1)
        heads, ends, shift = heads[kept], ends[kept], (ends - totals)[kept]
        return Found(shard, numbers[kept], heads, ends, np.maximum(heads, low + shift), np.minimum(ends, high + shift))

    def _select(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        part = self._part
        first, bounds = part.shard.bounds(part.start, part.start + part.size)
        long = np.flatnonzero(np.diff(bounds) >= self._shortest)
        return first + long, bounds[long], bounds[long + 1]


def document_at(shard: Shard, token: int) -> range:
    bounds = shard.bounds(token, token + 1)[1]
    return range(int(bounds[0]), int(bounds[-1]))


def held_out_from(shards: Sequence[Shard], share: float) -> list[int]:
    """Returns where each shard's held-out tokens begin. They are the last documents that hold `share` of the source.

    If that would be all of them, the first document is kept for training.
    """
    starts = [0, *accumulate(shard.size for shard in shards)]
    token = min(int(starts[-1] * (1 - share)), starts[-1] - 1)
    index = bisect_right(starts, token) - 1
    document = document_at(shards[index], token - starts[index])
    cut = starts[index] + document.start or document.stop
    return [min(max(cut - start, 0), shard.size) for start, shard in zip(starts, shards, strict=False)]
