"""Ranks that succeed or fail together, so that one rank's full disk never leaves the others waiting."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from ...parallel_state.errors import Failure

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """All ranks, over a gloo group. `Team()` is this process alone."""

    group: dist.ProcessGroup | None = None
    tick: Callable[[], None] = lambda: None  # as bytes move, so that a slow disk is not taken for a stall

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    def each(self, work: Callable[[], T]) -> T:
        """This rank's result. If the work raises on any rank, all raise that."""
        if self.size == 1:
            return work()
        result: Any = None
        report = None
        try:
            result = work()
        except (Failure, OSError) as error:
            report = error
        except Exception:  # a bug, which may not survive pickling
            report = Failure(f"rank {self.rank} failed:\n{traceback.format_exc()}")
        reports: list[Any] = [None] * self.size
        dist.all_gather_object(reports, report, group=self.group)
        if error := next(filter(None, reports), None):
            raise error
        return result

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        result: list[Any] = [self.each(lambda: work() if self.rank == 0 else None)]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=self.group)
        return result[0]

    def gather(self, work: Callable[[], T]) -> list[T]:
        """All do the work. Rank 0 gets the results, the others an empty list."""
        result = self.each(work)
        if self.size == 1:
            return [result]
        results: Any = [None] * self.size if self.rank == 0 else None
        dist.gather_object(result, results, dst=0, group=self.group)
        return results or []

    def scatter(self, work: Callable[[], list[T]]) -> T:
        """Rank 0 makes one value for each rank."""
        values: Any = self.each(lambda: work() if self.rank == 0 else None)
        if self.size == 1:
            return values[0]
        own: list[Any] = [None]
        dist.scatter_object_list(own, values, src=0, group=self.group)
        return own[0]
