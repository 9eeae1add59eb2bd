"""Carries a rank's progress and stop requests. It needs no torch, so it works from the rank's first moment."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .report import say
from .wire import Wire

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
SAME_CTRL_C_S = 0.1  # Wrappers such as `timeout` deliver one signal twice.
STACK_SIGNAL = signal.SIGUSR2
START_UP = "start-up"


def hold_signals(*numbers: int) -> None:
    """Keeps these pending until they are unblocked. A mask alone would leave them to numpy's threads, and be fatal."""

    def hold(number: int, _: object) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        signal.raise_signal(number)

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        signal.signal(number, hold)


class Heartbeat:
    """Reports progress to the supervisor at the other end of `wire`, if there is one."""

    def __init__(self, wire: Wire | None = None) -> None:
        self.stop_requested = False
        self._wire, self._beats, self._phases = wire, 0, []

    def request_stop(self, *_: object) -> None:
        self.stop_requested = True

    def beat(self) -> None:
        self._beats += 1
        self.tick()

    @contextmanager
    def long_phase(self, name: str) -> Iterator[None]:
        self._phases.append(name)
        self.tick()
        try:
            yield
        finally:
            self._phases.remove(name)
            self.tick()

    def tick(self) -> None:
        if self._wire:
            self._wire.send({"kind": "progress", "beats": self._beats, "phase": "".join(self._phases[-1:])})


class CtrlC:
    """The first Ctrl-C asks the job to stop, which rank 0 announces. The second ends it at once."""

    def __init__(self, rank: int) -> None:
        self._rank, self._first_at = rank, None

    def is_second(self) -> bool:
        """Records a SIGINT, and returns whether it is the second Ctrl-C."""
        if self._first_at is None:
            self._first_at = time.monotonic()
            if self._rank == 0:
                with suppress(RuntimeError):  # The signal may have interrupted a write to the same stream.
                    say("Stopping at the next safe point. Press Ctrl-C again to end at once.")
            return False
        return time.monotonic() - self._first_at > SAME_CTRL_C_S
