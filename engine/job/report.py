"""Shows an error once, although many processes may hold it."""

import signal
import sys
from contextlib import suppress

TURN_S = 5


def say(text: str) -> None:
    with suppress(OSError):
        over_the_bar = "\r\x1b[2K" if sys.stderr.isatty() else ""
        print(over_the_bar + text, file=sys.stderr, flush=True)


def show_error(message: str, first: bool = True) -> None:
    """Of processes that cannot confer, one goes first. Its exit makes torchrun or srun end the others, unheard."""
    if not first:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        ended = signal.sigtimedwait([signal.SIGTERM], TURN_S)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if ended:
            return
    say(f"error: {message}")
