"""What ranks tell `ithaca keep`: empty files in a folder. srun's exit code cannot, as it may be a killed peer's."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

FOLDER_VARIABLE = "ITHACA_KEEPER"


class Status(StrEnum):
    FINISHED = "finished"  # at train.steps or run.stop_at_step
    PAUSED = "paused"  # by a signal
    REFUSED = "refused"
    DIVERGED = "diverged"  # the guard stopped the run, and would again
    UNFIT = "unfit"  # this node is at fault
    TRYING = "trying"  # a rank here is making its first use of its device


def is_kept() -> bool:
    return FOLDER_VARIABLE in os.environ


def tell_keeper(word: Status) -> None:
    _with_file(word, Path.touch)


@contextmanager
def trying_device() -> Iterator[None]:
    """A rank that dies or hangs in here cannot speak, so it speaks first, and takes its word back."""
    _with_file(name := f"{Status.TRYING}-{os.getpid()}", Path.touch)
    try:
        with on_failure_tell(Status.UNFIT):
            yield
    finally:
        _with_file(name, Path.unlink)


def _with_file(name: str, action: Callable[[Path], None]) -> None:
    if is_kept():
        with suppress(OSError):  # without a word, the keeper takes the start for a crash
            action(Path(os.environ[FOLDER_VARIABLE], f"{name}.{node_name()}"))


@contextmanager
def on_failure_tell(word: Status) -> Iterator[None]:
    try:
        yield
    except Exception:
        tell_keeper(word)
        raise


def read_words(folder: Path) -> dict[str, set[str]]:
    """Each word that was said, and the nodes that said it."""
    words: dict[str, set[str]] = {}
    with suppress(OSError):
        for name in os.listdir(folder):
            word, _, node = name.partition(".")
            words.setdefault(word.partition("-")[0], set()).add(node)
    return words


def node_name() -> str:
    """As Slurm knows it."""
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename
