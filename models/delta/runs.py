"""How a ring cuts documents, as linear attention sees it. It needs no torch, so that the planner can use it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple


class Handover(NamedTuple):
    """A piece of a document that goes on elsewhere. Every ring rank has `Runs.slots` slots for such pieces."""

    slot: int  # It is counted over all the ranks.
    tokens: range


class Run(NamedTuple):
    """Consecutive tokens of a rank: some whole documents, or one piece of a document that the ring has cut."""

    cu_seqlens: tuple[int, ...]
    earlier: tuple[Handover, ...] = ()  # These are the document's pieces before it, in order.
    hands_over: bool = False

    @property
    def first_position(self) -> int:
        return sum(len(each.tokens) for each in self.earlier)


class Runs(NamedTuple):
    own: list[Run]  # They cover the rank's tokens, in order. Those that hand over take its slots in that order.
    slots: int


def runs_of(cu_seqlens: Sequence[int], shares: Sequence[Sequence[range]], rank: int) -> Runs:
    """`shares` has each ring rank's chunks of the stream."""
    bounds, by_rank = set(cu_seqlens), [list(_pieces(cu_seqlens, share)) for share in shares]
    leaving = [[range(cuts[0], cuts[-1]) for cuts in own if cuts[-1] not in bounds] for own in by_rank]
    slots = max(map(len, leaving))
    by_stop = {
        tokens.stop: Handover(source * slots + index, tokens)
        for source, own in enumerate(leaving)
        for index, tokens in enumerate(own)
    }
    runs = []
    for cuts in by_rank[rank]:
        earlier, start = [], cuts[0]
        while start not in bounds:
            earlier.append(by_stop[start])
            start = earlier[-1].tokens.start
        runs.append(Run(tuple(cut - cuts[0] for cut in cuts), tuple(earlier[::-1]), cuts[-1] not in bounds))
    return Runs(runs, slots)


def _pieces(cu_seqlens: Sequence[int], share: Sequence[range]) -> Iterator[list[int]]:
    """Yields the boundaries of each run. Chunks that touch in the stream count as one."""
    chunks: list[range] = []
    for chunk in filter(None, share):
        touches = chunks and chunks[-1].stop == chunk.start
        chunks.append(range(chunks.pop().start, chunk.stop) if touches else chunk)
    for chunk in chunks:
        whole = list(cu_seqlens[bisect_left(cu_seqlens, chunk.start) : bisect_right(cu_seqlens, chunk.stop)])
        for start, stop in pairwise(dict.fromkeys([chunk.start, *whole[:1], *whole[-1:], chunk.stop])):
            yield whole if whole[:1] + whole[-1:] == [start, stop] else [start, stop]
