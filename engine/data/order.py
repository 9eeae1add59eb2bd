"""Decides the order in which one source gives its windows. Checkpoints rely on it: see `position.ORDER_VERSION`.

Window `w` is tokens `[w·S, w·S + S]`. A position counts the windows taken, over all epochs.

Shuffling has two levels, so that a position means something at another S. The source is cut into units whose size
does not depend on S. An epoch permutes the units and takes them in rounds; a round permutes the windows that start
in its units. After a whole round, the same units are used up whatever S was.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from .permutation import Permutation

UNITS, MAX_UNIT_TOKENS = 2**15, 2**20
ROUNDS, MAX_ROUND_UNITS = 32, 4096


@dataclass(frozen=True)
class Order:
    size: int
    seq_len: int
    shuffle: bool
    seed: int
    stream: int
    """This is the source's number in the run, so that sources of one size are not shuffled alike."""
    inherited: tuple[int, int] | None = None
    """Holds an epoch that an earlier stage began, and the seed that it keeps to its end."""
    packed: bool = False
    """If set, the source gives packed samples, not windows: see `packing.py`."""

    @property
    def windows(self) -> int:
        return (self.size - 1) // self.seq_len

    @property
    def unit_tokens(self) -> int:
        return min(1 << ((self.size - 1) // UNITS).bit_length(), MAX_UNIT_TOKENS)

    @property
    def units(self) -> int:
        return -(-self.size // self.unit_tokens)

    def seed_of(self, epoch: int) -> int:
        return self.inherited[1] if self.inherited and self.inherited[0] == epoch else self.seed

    def permutation(self, size: int, epoch: int, *key: int) -> Permutation:
        return Permutation(size, self.seed_of(epoch), self.stream, epoch, *key)

    def in_stage(self, seq_len: int, seed: int, packed: bool, epoch_under_way: int | None) -> "Order":
        inherited = None if epoch_under_way is None else (epoch_under_way, self.seed_of(epoch_under_way))
        return replace(self, seq_len=seq_len, seed=seed, packed=packed, inherited=inherited)


class Walk:
    """Computes an `Order`. It keeps a few tables of kilobytes, and none with an entry for each window."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self._round_units = min(-(-self.order.units // ROUNDS), MAX_ROUND_UNITS)
        self._round_starts = lru_cache(2)(self._find_round_starts)
        self._round = lru_cache(2)(self._lay_out_round)

    def window(self, position: int) -> int:
        epoch, taken = divmod(position, self.order.windows)
        if not self.order.shuffle:
            return taken
        starts = self._round_starts(epoch)
        number = bisect_right(starts, taken) - 1
        permutation, totals, ends = self._round(epoch, number)
        rank = permutation[taken - starts[number]]
        unit = np.searchsorted(totals, rank, side="right")
        return int(ends[unit] - totals[unit]) + rank

    def frontier(self, position: int) -> tuple[int, int]:
        """Returns the epoch, and how many tokens at the start of its permuted units hold all that was taken in it."""
        epoch, taken = divmod(position, self.order.windows)
        if not (self.order.shuffle and taken):
            return epoch, taken * self.order.seq_len
        starts = self._round_starts(epoch)
        number = bisect_right(starts, taken) - 1
        return epoch, (number + (taken > starts[number])) * self._round_units * self.order.unit_tokens

    def beyond(self, epoch: int, frontier: int) -> int:
        """Returns the first position that lies wholly after a frontier."""
        order = self.order
        if order.shuffle:
            starts = self._round_starts(epoch)
            taken = starts[min(-(-frontier // (self._round_units * order.unit_tokens)), len(starts) - 1)]
        else:
            taken = min(-(-frontier // order.seq_len), order.windows)
        return epoch * order.windows + taken

    def _windows_of_rounds(self, epoch: int, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each unit of these rounds, how many windows start in it and the number of the next window."""
        order = self.order
        units = order.permutation(order.units, epoch).between(first * self._round_units, end * self._round_units)
        before, after = (
            np.minimum(-(-u * order.unit_tokens // order.seq_len), order.windows) for u in (units, units + 1)
        )
        return after - before, after

    def _find_round_starts(self, epoch: int) -> list[int]:
        """Counts the windows taken before each round, and in the whole epoch."""
        order = self.order
        if order.unit_tokens % order.seq_len == 0:  # All units but the last then have equally many windows.
            each = order.unit_tokens // order.seq_len
            last = order.permutation(order.units, epoch).index(order.units - 1)
            units = np.r_[np.arange(0, order.units, self._round_units), order.units]
            return (units * each - (units > last) * (order.units * each - order.windows)).tolist()
        sizes = [np.zeros(1, np.int64)]
        for first in range(0, -(-order.units // self._round_units), ROUNDS):  # Chunks keep the memory small.
            counts, _ = self._windows_of_rounds(epoch, first, first + ROUNDS)
            sizes.append(np.add.reduceat(counts, np.arange(0, len(counts), self._round_units)))
        return np.cumsum(np.concatenate(sizes)).tolist()

    def _lay_out_round(self, epoch: int, number: int) -> tuple[Permutation, np.ndarray, np.ndarray]:
        counts, ends = self._windows_of_rounds(epoch, number, number + 1)
        totals = np.cumsum(counts)
        return self.order.permutation(int(totals[-1]), epoch, number), totals, ends
