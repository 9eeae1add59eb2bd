"""Cuts a layer's exchange into rounds that no skew of the routing can make large. It needs no torch.

A round is a run of each rank's tokens. The ranks count their picks by chunk, a fraction of a round. Where a round would
bring any rank over its capacity, all of them cut it at a chunk's edge.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...parallel_state.layout import even_parts
from ..ffn.experts import Experts

HEADROOM = 1.5  # A rank takes up to this many times an even load at once, and keeps as much for the backward pass.
MOST_TOKENS = 8192  # Longer rounds make the matmuls no faster.
LEAST_CHUNKS = 4  # A round that could only be halved would leave room unused, and more would be computed again.
LEAST_OVERLAPPED_TOKENS = 2048  # A GPU splits a tile of this many in two, to send one half beside the other's work.


class Counts(NamedTuple):
    """Each has a row for each chunk."""

    picks: np.ndarray  # It has all ep ranks' picks of each expert.
    sent: np.ndarray  # It has this rank's tokens that go to each rank. A token goes once, however many picks it has.
    received: np.ndarray


class Round(NamedTuple):
    start: int
    stop: int
    sent: tuple[int, ...]
    received: tuple[int, ...]
    loads: tuple[int, ...]  # Each of this rank's experts gets this many picks.

    @property
    def tokens(self) -> slice:
        """These of its tile's tokens take part."""
        return slice(self.start, self.stop)


@dataclass(frozen=True)
class Rounds:
    experts: Experts
    ep: int
    tokens: int  # A rank has this many,
    tile_tokens: int  # in tiles of this size, of which the last may be shorter.
    on_gpu: bool

    @cached_property
    def in_a_tile(self) -> int:
        """Counts a tile's rounds, if none has to be cut."""
        overlaps = self.on_gpu and self.ep > 1 and self.tile_tokens >= LEAST_OVERLAPPED_TOKENS
        return max(-(-self.tile_tokens // MOST_TOKENS), 1 + overlaps)

    @property
    def chunks_in_a_tile(self) -> int:
        return self.in_a_tile * self._chunks_in_a_round

    @property
    def chunk_tokens(self) -> int:
        """Even if all ranks send a whole chunk to one rank, that is no more than an even round's load."""
        return -(-self.tile_tokens // self.chunks_in_a_tile)

    @property
    def chunks(self) -> int:
        return -(-self.tokens // self.tile_tokens) * self.chunks_in_a_tile

    @property
    def round_tokens(self) -> int:
        return self.chunk_tokens * self._chunks_in_a_round

    def capacity(self, tokens: int) -> int:
        """Returns the most picks that a rank takes on at once, when each rank sends this many tokens."""
        most = self.ep * min(self.experts.top_k, len(self._owned[0]))
        even = self.ep * self.experts.top_k * len(self._owned[0]) / self.experts.count
        return math.ceil(tokens * min(most, max(self.experts.top_k, HEADROOM * even)))

    @cached_property
    def mean_reach(self) -> float:
        return sum(self._reach())

    def _reach(self) -> list[float]:
        """Returns the chance that a token goes to each rank, if its picks are random."""
        count, top_k = self.experts.count, self.experts.top_k
        return [1 - math.comb(count - len(own), top_k) / math.comb(count, top_k) for own in self._owned]

    def even_counts(self, rank: int) -> Counts:
        """Returns the counts of a routing without skew."""
        lengths = np.array([len(chunk) for tile in self._tiles() for chunk in tile])[:, None]
        totals = lengths * self.ep * self.experts.top_k * np.arange(self.experts.count + 1) // self.experts.count
        sent = np.ceil(lengths * self._reach()).astype(np.int64)
        return Counts(np.diff(totals), sent, sent[:, [rank] * self.ep])

    def fullest_counts(self, rank: int) -> Counts:
        """Returns counts that fill every round and every buffer of a rank, and so take the most memory."""
        (picks, sent, _), own, top_k = self.even_counts(rank), self._owned[rank], self.experts.top_k
        lengths = picks.sum(1, keepdims=True) // (self.ep * top_k)
        load = lengths * self.capacity(self.round_tokens) // self.round_tokens
        picks = np.zeros_like(picks)
        picks[:, own] = np.diff(load * np.arange(len(own) + 1) // len(own))
        everywhere = np.ones_like(sent)
        return Counts(
            picks,
            everywhere * lengths * min(top_k, self.ep) // self.ep,
            everywhere * np.minimum(lengths, -(-load // self.ep)),
        )

    def by_tile(self, counts: Counts, rank: int) -> list[list[Round]]:
        """Returns each tile's rounds. All ep ranks cut alike, since they have the same `counts.picks`."""
        by_rank = np.add.reduceat(counts.picks, [own.start for own in self._owned], axis=1)
        own, capacity, tiles = self._owned[rank], self.capacity(self.round_tokens), []
        for number, chunks in enumerate(self._tiles()):
            first, rounds = number * self.chunks_in_a_tile, []
            for run in self._runs(by_rank[first : first + len(chunks)], capacity):
                picks, sent, received = (tuple(x[first + run.start : first + run.stop].sum(0).tolist()) for x in counts)
                if tokens := range(chunks[run.start].start, chunks[run.stop - 1].stop):
                    rounds.append(Round(tokens.start, tokens.stop, sent, received, picks[own.start : own.stop]))
            tiles.append(rounds)
        return tiles

    @property
    def _chunks_in_a_round(self) -> int:
        return max(self.ep, LEAST_CHUNKS) if self.ep > 1 else 1

    @cached_property
    def _owned(self) -> list[range]:
        return even_parts(range(self.experts.count), self.ep)

    def _tiles(self) -> Iterator[list[range]]:
        """Yields each tile's chunks, of which the last ones may be empty."""
        for start in range(0, self.tokens, self.tile_tokens):
            tile, size = range(min(self.tile_tokens, self.tokens - start)), self.chunk_tokens
            yield [tile[chunk * size : (chunk + 1) * size] for chunk in range(self.chunks_in_a_tile)]

    def _runs(self, by_rank: np.ndarray, capacity: int) -> Iterator[range]:
        start = 0
        while start < len(by_rank):
            busiest = by_rank[start : start + self._chunks_in_a_round].cumsum(0).max(1)
            yield range(start, start := start + max(1, int((busiest <= capacity).sum())))
