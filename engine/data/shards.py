"""Defines the parts that a source is made of: a shard, or a slice of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .indexed import IndexedShard
from .vocabulary import Vocabulary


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


@dataclass(frozen=True, eq=False)
class ShardSlice:
    """Selects `size` tokens of a shard from `start`, which are `documents` whole documents from `first_document`."""

    shard: Shard
    start: int
    size: int
    first_document: int
    documents: int

    def find(self, low: int, high: int) -> Found:
        """Finds tokens `[low, high)`, counted from the slice's start."""
        low, high = self.start + low, self.start + high
        first, bounds = self.shard.bounds(low, high)
        full = np.flatnonzero(np.diff(bounds))
        heads, ends = bounds[full], bounds[full + 1]
        return Found(self.shard, first + full, heads, ends, np.maximum(heads, low), np.minimum(ends, high))


def document_at(shard: Shard, token: int) -> range:
    bounds = shard.bounds(token, token + 1)[1]
    return range(int(bounds[0]), int(bounds[-1]))
