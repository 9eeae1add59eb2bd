"""A slow Slurm controller or bucket must not hold up the page."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ...parallel_state.errors import Failure

T = TypeVar("T")
EVERY_S = 10  # The controller serves everyone, and a bucket charges for each listing.
WAIT_S = 2


class Polled(Generic[T]):
    """Keeps the last answer of a function, which stands if the next call fails or takes long."""

    def __init__(self, ask: Callable[[], T], first: T) -> None:
        self._ask, self._answer, self.error = ask, first, ""
        self._asked_at, self._asking = -float("inf"), threading.Lock()

    def latest(self) -> T:
        if time.monotonic() > self._asked_at + EVERY_S and not self._asking.locked():
            asking = threading.Thread(target=self.refresh, daemon=True)
            asking.start()
            asking.join(WAIT_S)
        return self._answer

    def refresh(self) -> None:
        with self._asking:
            try:
                self._answer, self.error = self._ask(), ""
            except (Failure, OSError) as error:
                self.error = str(error)
            self._asked_at = time.monotonic()
