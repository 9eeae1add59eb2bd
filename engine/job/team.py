"""Makes ranks succeed or fail together, so that one rank's full disk never leaves the others waiting."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from ...parallel_state.errors import Failure
from ...parallel_state.values import broadcast_bytes, decode, encode, gather_bytes, scatter_bytes

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """A team is all ranks of a gloo group. `Team()` is this process alone.

    A result that goes to another rank must be a value that `parallel_state.values` can encode.
    """

    group: dist.ProcessGroup | None = None
    tick: Callable[[], None] = lambda: None  # It is called as bytes move, so that a slow disk is not taken for a stall.

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    def each(self, work: Callable[[], T]) -> T:
        """Returns this rank's result. If the work raises an error on any rank, all ranks raise it."""
        if not self.group or self.size == 1:
            return work()
        result: Any = None
        report = None
        try:
            result = work()
        except OSError as error:
            details = (error.errno, error.strerror, error.filename and str(error.filename))
            report = ([], details if error.errno else (str(error),))
        except Failure as error:
            report = ([kind.__name__ for kind in type(error).__mro__], (str(error),))
        except Exception:  # This is a bug, so its traceback travels with it.
            report = ([Failure.__name__], (f"rank {self.rank} failed:\n{traceback.format_exc()}",))
        reports = gather_bytes(encode(report) if report else b"", self.group)
        if first := broadcast_bytes(next(filter(None, reports), b""), self.group):
            names, arguments = decode(first)
            failures = {kind.__name__: kind for kind in _with_subclasses(Failure)}
            raise next((failures[name] for name in names if name in failures), OSError)(*arguments)
        return result

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        if not self.group or self.size == 1:
            return work()
        return decode(broadcast_bytes(self.each(lambda: encode(work()) if self.rank == 0 else b""), self.group))

    def gather(self, work: Callable[[], T]) -> list[T]:
        """All do the work. Rank 0 gets the results, the others an empty list."""
        if not self.group or self.size == 1:
            return [work()]
        return list(map(decode, gather_bytes(self.each(lambda: encode(work())), self.group)))

    def scatter(self, work: Callable[[], list[T]]) -> T:
        """Rank 0 makes one value for each rank."""
        if not self.group or self.size == 1:
            return work()[0]
        return decode(scatter_bytes(self.each(lambda: list(map(encode, work())) if self.rank == 0 else []), self.group))


def _with_subclasses(kind: type[Failure]) -> list[type[Failure]]:
    return [kind, *(each for subclass in kind.__subclasses__() for each in _with_subclasses(subclass))]
