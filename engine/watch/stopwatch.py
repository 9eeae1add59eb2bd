"""Measures where the host's time goes between two rows of the metrics."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import record_function

MARK = "ithaca: "  # It stands before a phase's name in a trace.


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)  # It holds the current lap's seconds by phase.
        self._lap_start = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with record_function(MARK + name):
                yield
        finally:  # A validation that was cut short is still no part of the step.
            self.seconds[name] += time.perf_counter() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._lap_start += time.perf_counter() - start

    def lap(self) -> tuple[float, defaultdict[str, float]]:
        """Ends the lap, and returns its seconds in all and by phase."""
        start, self._lap_start = self._lap_start, time.perf_counter()
        phases, self.seconds = self.seconds, defaultdict(float)
        return self._lap_start - start, phases
