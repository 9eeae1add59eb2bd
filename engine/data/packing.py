"""Packs whole documents into samples. Checkpoints rely on this order: see `position.ORDER_VERSION`.

An epoch takes the units of `order.py` in groups. The documents that begin in a group's units are packed together, and
their samples are shuffled. How many samples a group gives is known only once it is packed, so a position comes with an
anchor: a group, counted over all epochs, and the position of its first sample. Lookups count from there.
"""

import threading
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...parallel_state.errors import Refusal
from ..storage.threads import concurrently
from .corpus import Corpus, Cut
from .division import Division
from .order import Order

# A group has at least this many samples, for little padding, and this many units, for a good shuffle.
GROUP_SAMPLES, GROUP_UNITS = 256, 128
KEPT_TOKENS = 2**26  # Balancing visits a step's samples twice, so a source keeps the groups of a large step packed.

Anchor = tuple[int, int]


class Groups:
    """Decides which units are packed together, without reading a file."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self.count = max(1, order.units // max(GROUP_UNITS, GROUP_SAMPLES * order.seq_len // order.unit_tokens))

    def ranges(self, group: int) -> list[tuple[int, int]]:
        """Returns the ranges of a group's tokens, in the source's order."""
        order, (epoch, number) = self._order, divmod(group, self.count)
        units = np.arange(self._edge(number), self._edge(number + 1))
        if order.shuffle and self.count > 1:
            units = np.sort(order.permutation(order.units, epoch).between(units[0], units[-1] + 1))
        gaps = np.diff(units) > 1
        starts, stops = units[np.r_[True, gaps]] * order.unit_tokens, (units[np.r_[gaps, True]] + 1) * order.unit_tokens
        return list(zip(starts.tolist(), np.minimum(stops, order.size).tolist(), strict=True))

    def frontier(self, anchor: Anchor, position: int) -> tuple[int, int]:
        """Returns what `Walk.frontier` does for windows. A group that was begun counts whole."""
        epoch, number = divmod(anchor[0] + (position > anchor[1]), self.count)
        return epoch, self._edge(number) * self._order.unit_tokens

    def beyond(self, epoch: int, frontier: int) -> int:
        """Returns the first group that lies wholly after a frontier."""
        units = -(-frontier // self._order.unit_tokens)
        return epoch * self.count + bisect_left(range(self.count), units, key=self._edge)

    def _edge(self, number: int) -> int:
        return number * self._order.units // self.count


@dataclass(frozen=True)
class Packed:
    """Holds one packed group. Sample `i` is the ranges `pieces[edges[i] : edges[i + 1]]`."""

    pieces: np.ndarray
    edges: np.ndarray

    def __len__(self) -> int:
        return len(self.edges) - 1


class GroupSize(NamedTuple):
    samples: int
    tokens: int


class Packs:
    """Finds a source's packed samples by position. It is safe to call from any thread."""

    def __init__(
        self, corpus: Corpus, order: Order, anchor: Anchor = (0, 0), tick: Callable[[], None] = lambda: None
    ) -> None:
        self.corpus, self._order, self._near, self._tick = corpus, order, anchor, tick
        self.groups, self._lock = Groups(order), threading.Lock()
        self.shared_sizes: dict[int, GroupSize] = {}
        """Holds the sizes of groups that some rank has packed at start-up."""
        self._packed = lru_cache(min(2 + KEPT_TOKENS * self.groups.count // order.size, 16))(self._pack)
        self.size_of = lru_cache(4096)(self._size_of)

    @cached_property
    def per_epoch(self) -> int:
        """Counts the samples in an epoch: exactly for a source of one group, and otherwise by scaling up the first."""
        samples, tokens = self.size_of(0)
        if self.groups.count == 1 or not samples:
            return samples or max(self._order.windows, 1)
        return max(1, round(samples * self._order.size / np.int64(tokens)))

    def first_groups(self) -> list[int]:
        """Lists the groups whose sizes every rank needs at a start: the first, and the one under way."""
        return sorted({0, self._near[0] * (self.groups.count > 1)})

    def cut(self, position: int) -> Cut:
        group, first = self.anchor(position)
        with self._lock:  # Otherwise each thread that reads a sample of the group would pack it.
            packed, index = self._packed(group * (self.groups.count > 1)), position - first
        if self._order.shuffle:
            epoch, number = divmod(group, self.groups.count)
            index = self._order.permutation(len(packed), epoch, number)[index]
        pieces = packed.pieces[packed.edges[index] : packed.edges[index + 1]]
        return Cut(self.corpus, self._order.seq_len, pieces.tolist(), undivided=True)

    def anchor(self, position: int) -> Anchor:
        """Finds the group that has this position. All groups between it and the last one asked for get packed."""
        with self._lock:
            group, first = self._near
            if self.groups.count == 1 and (count := self._count(0)):  # Every epoch packs the same documents.
                epochs = (position - first) // count
                return group + epochs, first + epochs * count
            while position < first:
                group -= 1
                first -= self._count(group)
            last_with_samples = group
            while position >= first + (count := self._count(group)):
                group, first = group + 1, first + count
                if count:
                    last_with_samples = group
                elif group - last_with_samples > 2 * self.groups.count:
                    raise no_targets(self.corpus)
            self._near = group, first
            return self._near

    def in_one_epoch(self) -> int:
        """Counts the first epoch's samples exactly. That packs each group whose size is not shared."""
        return sum(map(self._count, range(self.groups.count)))

    def describe(self, position: int, share: float) -> list[str]:
        """Returns start-up lines. The epochs are estimated from the last anchor, so that nothing more is packed."""
        (group, first), (samples, tokens) = self._near, self.size_of(0)
        epochs = group / self.groups.count + (position - first) / self.per_epoch
        padding = 1 - tokens / max(samples * (self._order.seq_len + 1), 1)
        about = "about " * (self.groups.count > 1)
        line = f"{self.corpus.source}: packed into {about}{self.per_epoch:,} samples, with {padding:.1%} padding"
        return [*self.corpus.describe(share, epochs), line]

    def _count(self, group: int) -> int:
        return self.size_of(group).samples

    def _size_of(self, group: int) -> GroupSize:
        if group in self.shared_sizes:
            return self.shared_sizes[group]
        packed = self._packed(group)
        self._tick()  # Passing over a long range of samples packs many groups.
        return GroupSize(len(packed), int(np.diff(packed.pieces).sum()))

    def _pack(self, group: int) -> Packed:
        corpus, seq_len = self.corpus, self._order.seq_len

        def pieces_in(span: tuple[int, int]) -> np.ndarray:
            return _pieces(corpus.bounds(*span), *span, seq_len)

        pieces = np.concatenate(concurrently(pieces_in, self.groups.ranges(group), corpus.threads))
        bins = best_fit(np.diff(pieces)[:, 0], seq_len + 1)
        # Samples, and the pieces inside each, come in the order of the source.
        _, firsts, members = np.unique(bins, return_index=True, return_inverse=True)
        leaders = firsts[members]
        edges = np.r_[0, np.cumsum(np.unique(leaders, return_counts=True)[1])]
        return Packed(pieces[np.argsort(leaders, kind="stable")], edges)


def share_sizes(wanted: Sequence[tuple[Packs, Iterable[int]]], division: Division) -> None:
    """One rank packs each of these groups, and all learn its size. All ranks call it together."""
    groups = [(packs, group) for packs, numbers in wanted for group in numbers]
    sizes = division.map(lambda each: each[0].size_of(each[1])[:], groups, threads=1)  # Packing holds the GIL.
    for (packs, group), size in zip(groups, sizes, strict=True):
        packs.shared_sizes[group] = GroupSize(*size)


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Returns each item's bin. From the longest down, an item goes where it leaves the least room."""
    order, total = np.argsort(-lengths, kind="stable"), len(lengths)
    chosen, opened, shortest = [], 0, int(lengths.min(initial=capacity))
    rooms: list[int] = []  # Each entry is room × total + bin, in ascending order.
    for length in lengths[order].tolist():
        if (place := bisect_left(rooms, length * total)) < len(rooms):
            room, number = divmod(rooms.pop(place), total)
        else:
            room, number, opened = capacity, opened, opened + 1
        chosen.append(number)
        if room - length >= shortest:
            insort(rooms, (room - length) * total + number)
    bins = np.empty(total, np.int64)
    bins[order] = chosen
    return bins


def _pieces(bounds: np.ndarray, start: int, stop: int, seq_len: int) -> np.ndarray:
    """Returns a row (start, stop) for each document that begins in `[start, stop)` and has two tokens or more.

    A document too long for a sample counts as its windows, which overlap by a token so that no target is lost.
    """
    heads, ends = bounds[:-1], bounds[1:]
    first = np.maximum(-(-(start - heads) // seq_len), 0)
    counts = np.maximum(-(-(np.minimum(ends - 1, stop) - heads) // seq_len) - first, 0)
    windows = np.arange(counts.sum()) + np.repeat(first + counts - np.cumsum(counts), counts)
    starts = np.repeat(heads, counts) + windows * seq_len
    return np.stack([starts, np.minimum(starts + seq_len + 1, np.repeat(ends, counts))], 1)


def no_targets(corpus: Corpus) -> Refusal:
    return Refusal(f"{corpus.source} has no document of two tokens or more, so it has no target. Remove it.")
