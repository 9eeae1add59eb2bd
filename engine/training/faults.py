"""A fault on one rank that leaves the weights sound waits until all ranks have heard of it and have saved."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...parallel_state.errors import Failure
from ..checkpoint.team import Team


class DeferredFault:
    def __init__(self, team: Team) -> None:
        self._team = team
        self.error: Exception | None = None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """For work that the other ranks do not wait for, or in which all fail together. The first error is kept."""
        try:
            yield
        except (Failure, OSError) as error:
            self.error = self.error or error

    def raise_together(self, outcome: str) -> None:
        """If any rank has a fault, all raise it. All ranks call it together."""

        def own() -> None:
            if isinstance(self.error, Failure):
                raise type(self.error)(f"{self.error}\n{outcome}")
            if self.error:
                raise Failure(f"{self.error}. Mend that, then resume.\n{outcome}")

        self._team.each(own)
