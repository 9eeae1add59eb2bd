"""Chooses the source of each sample of a blend. Checkpoints rely on it: see `position.ORDER_VERSION`.

Each sample is a turn. For any turn, and without going through those before it, `pick` returns its source and how many
turns that source had before, and `counts` returns how many each source had before.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

import numpy as np

MIN_SHARE = Fraction(1, 10**6)  # A block is at least 1 / share turns long.
MIN_BLOCK = 4096


def exact_shares(weights: Sequence[float]) -> list[Fraction]:
    """Weights count as the decimals that were typed, so 0.1 : 0.3 is exactly 1 : 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    total = sum(exact)
    return [weight / total for weight in exact]


class SizeBlend:
    """Source `s` has exactly `sizes[s]` of every `sum(sizes)` turns, spread evenly, however small its share.

    The list is halved again and again, and each half gets its rounded share of the turns that reach it.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sums = [0, *accumulate(sizes)]

    def pick(self, turn: int) -> tuple[int, int]:
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle, left = (low + high) // 2, self._left_turns(turn, low, high)
            if self._left_turns(turn + 1, low, high) > left:
                high, turn = middle, left
            else:
                low, turn = middle, turn - left
        return low, turn

    def counts(self, turns: int) -> list[int]:
        def split(turns: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [turns]
            middle, left = (low + high) // 2, self._left_turns(turns, low, high)
            return split(left, low, middle) + split(turns - left, middle, high)

        return split(turns, 0, len(self._sums) - 1)

    def _left_turns(self, turns: int, low: int, high: int) -> int:
        left, both = self._sums[(low + high) // 2] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * turns * left + both) // (2 * both)


class WeightedBlend:
    """After any number of turns, each source has had its exact share of them, rounded up or down.

    That gives each draw from a source an earliest turn and a deadline, and taking the earliest deadline first meets
    them all. It is sequential, so it runs on one block of turns, between counts that are computed directly.
    """

    def __init__(self, shares: Sequence[Fraction]) -> None:
        self._total = math.lcm(*(share.denominator for share in shares))
        self._weights = [int(share * self._total) for share in shares]
        self._length = max(MIN_BLOCK, math.ceil(1 / min(shares)))  # Every source then has a turn in every block.
        self._block = lru_cache(2)(self._schedule)

    def pick(self, turn: int) -> tuple[int, int]:
        block, offset = divmod(turn, self._length)
        before, sources, ranks = self._block(block)
        source = int(sources[offset])
        return source, before[source] + int(ranks[offset])

    def counts(self, turns: int) -> list[int]:
        block, offset = divmod(turns, self._length)
        before, sources, _ = self._block(block)
        inside = np.bincount(sources[:offset], minlength=len(before)).tolist()
        return [a + b for a, b in zip(before, inside, strict=True)]

    def _earliest(self, source: int, draw: int) -> int:
        return draw * self._total // self._weights[source]

    def _deadline(self, source: int, draw: int) -> int:
        return -(-(draw + 1) * self._total // self._weights[source])

    def _counts_at_edge(self, turns: int) -> list[int]:
        """Rounds the shares so that the turns before and after this edge of a block can both be scheduled.

        The turns before can, if the sources whose open draws became possible last are never, together, a whole draw
        ahead of their shares. The turns after can, if those whose draws are due first are never a whole draw behind.
        A rounding that suits both orders always exists (two-way rounding), and so rounding up by deadline, wherever
        the first rule allows it, finds one.
        """
        counts = [turns * weight // self._total for weight in self._weights]
        rests = [turns * weight % self._total for weight in self._weights]
        latest_first = sorted((s for s, rest in enumerate(rests) if rest), key=lambda s: -self._earliest(s, counts[s]))
        room = np.array([-(-rest // self._total) for rest in accumulate(rests[s] for s in latest_first)])
        for _, source, place in sorted((self._deadline(s, counts[s]), s, p) for p, s in enumerate(latest_first)):
            if room[place:].all():
                room[place:] -= 1
                counts[source] += 1
        return counts

    def _schedule(self, block: int) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Returns the counts before a block and, for each turn, its source and that source's earlier turns in it."""
        start = block * self._length
        before, after = self._counts_at_edge(start), self._counts_at_edge(start + self._length)
        waiting = sorted((self._earliest(s, draw), s, draw) for s, draw in enumerate(before) if draw < after[s])
        ready, sources, ranks = [], np.empty(self._length, np.int32), np.empty(self._length, np.int32)
        for offset in range(self._length):
            while waiting and waiting[0][0] <= start + offset:
                _, source, draw = heapq.heappop(waiting)
                heapq.heappush(ready, (self._deadline(source, draw), source, draw))
            _, source, draw = heapq.heappop(ready)
            sources[offset], ranks[offset] = source, draw - before[source]
            if draw + 1 < after[source]:
                heapq.heappush(waiting, (self._earliest(source, draw + 1), source, draw + 1))
        return before, sources, ranks
