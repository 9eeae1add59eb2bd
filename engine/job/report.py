"""Results, notes and errors are printed here and nowhere else, so that each is escaped."""

import signal
import sys
from contextlib import suppress

from ...parallel_state.escapes import escaped

TURN_S = 5


def show(text: object, end: str = "\n") -> None:
    """Prints a result, on standard output."""
    print(escaped(str(text)), end=end, flush=True)


def say(text: str) -> None:
    """Prints a note, a warning or an error, on standard error."""
    with suppress(OSError):
        over_the_bar = "\r\x1b[2K" if sys.stderr.isatty() else ""
        print(over_the_bar + escaped(text), file=sys.stderr, flush=True)


def show_error(message: str, first: bool = True) -> None:
    """Unless `first`, it waits for the first process's exit to make torchrun or srun end it, so errors show once."""
    if not first:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        ended = signal.sigtimedwait([signal.SIGTERM], TURN_S)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if ended:
            return
    say(f"error: {message}")
