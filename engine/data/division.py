"""Divides the work of a start among the ranks and their threads, so that each file is looked at once in a job."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

from ..storage.threads import concurrently

if TYPE_CHECKING:
    from ..job.team import Team

ITEMS_A_ROUND = 256  # The ranks meet after each has done this many, so that none waits until its collective times out.

T = TypeVar("T")
R = TypeVar("R")


class Division:
    """All ranks of the team call its methods together, with the same items. Without a team, this process is alone.

    Results must be values that a `Team` can send. An error on any rank is raised on all.
    """

    def __init__(self, team: "Team | None" = None, threads: int = 1) -> None:
        """A rank does this many `threads` of items at once, unless a call asks for another number."""
        self._team, self.threads = team, threads
        self._rank, self._ranks = (team.rank, team.size) if team else (0, 1)
        self.tick: Callable[[], None] = team.tick if team else lambda: None

    def lead(self, work: Callable[[], R]) -> R:
        """Rank 0 does the work, and all get its result."""
        return self._team.lead(work) if self._team else work()

    def map(self, work: Callable[[T], R], items: Sequence[T], threads: int | None = None) -> list[R]:
        """One rank does each item, and all get every result. A result should be kilobytes at most."""
        results = []
        for gathered in self.gather(work, items, threads):
            results += self.lead(gathered.copy)
        return results

    def gather(self, work: Callable[[T], R], items: Sequence[T], threads: int | None = None) -> Iterator[list[R]]:
        """Yields the results in order, a round at a time. Ranks other than 0 get empty lists."""
        for first in range(0, len(items), size := ITEMS_A_ROUND * self._ranks):
            some = items[first : first + size]
            # Few items go to ranks that lie far apart, and so to different nodes.
            own = some[len(some) * self._rank // self._ranks : len(some) * (self._rank + 1) // self._ranks]
            do = partial(self.alone, work, own, threads)
            yield [*chain.from_iterable(self._team.gather(do))] if self._team else do()

    def alone(self, work: Callable[[T], R], items: Sequence[T], threads: int | None = None) -> list[R]:
        """This rank does all items, in threads. Each one counts as progress."""

        def with_tick(item: T) -> R:
            result = work(item)
            self.tick()
            return result

        return concurrently(with_tick, items, threads or self.threads)
