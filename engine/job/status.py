"""Ranks report to `ithaca keep` with empty files, since srun's exit code may be that of a killed peer."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

FOLDER_VARIABLE = "ITHACA_KEEPER"


class Status(StrEnum):
    FINISHED = "finished"  # The run reached train.steps or run.stop_at_step.
    PAUSED = "paused"  # A signal stopped the run.
    REFUSED = "refused"
    DIVERGED = "diverged"  # The gradient guard stopped the run, and would again.
    UNFIT = "unfit"  # This node is at fault.
    TRYING = "trying"  # A rank on this node is using its device for the first time.


def is_kept() -> bool:
    return FOLDER_VARIABLE in os.environ


def tell_keeper(status: Status) -> None:
    _with_file(status, Path.touch)


@contextmanager
def trying_device() -> Iterator[None]:
    """A rank that dies or hangs in here cannot report that, so it reports first, and withdraws that later."""
    _with_file(name := f"{Status.TRYING}-{os.getpid()}", Path.touch)
    try:
        yield
    except Exception:
        tell_keeper(Status.UNFIT)
        raise
    finally:
        _with_file(name, Path.unlink)


def _with_file(name: str, action: Callable[[Path], None]) -> None:
    if is_kept():
        with suppress(OSError):  # Without a status, the keeper takes the start for a crash.
            action(Path(os.environ[FOLDER_VARIABLE], f"{name}.{node_name()}"))


def read_statuses(folder: Path) -> dict[str, set[str]]:
    """Maps each status that was reported to the nodes that reported it."""
    statuses: dict[str, set[str]] = {}
    with suppress(OSError):
        for name in os.listdir(folder):
            status, _, node = name.partition(".")
            statuses.setdefault(status.partition("-")[0], set()).add(node)
    return statuses


def node_name() -> str:
    """Returns this node's name, as Slurm knows it."""
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename
