"""Pins keep a checkpoint that something else needs from being pruned. Each is a small file beside the checkpoint."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ...parallel_state.errors import Failure
from ..config.stored import by_step
from .files import reading, write_whole
from .manifest import checksum, step_of

LEASE_S = 600  # A reader's pin lapses this long after its last renewal. That allows for clocks that differ.
_READER = ".reader"


class Pin(NamedTuple):
    file: Path

    @property
    def holder(self) -> str:
        with suppress(Failure), reading(self.file) as stream:
            return os.fsdecode(stream.read(1024))
        return "an unknown holder"

    @property
    def is_lasting(self) -> bool:
        return self.file.suffix != _READER


def pin(checkpoint: str | Path, run_dir: str | Path) -> str | None:
    """Keeps a checkpoint, which need not be saved yet, for the run in `run_dir`. Returns a warning if that fails.

    It does nothing for a path that no run prunes, such as a run's own folder or a checkpoint that was copied out.
    """
    if file := lasting_file(checkpoint, run_dir):
        try:
            if not file.exists():
                write_whole(file, os.fsencode(Path(run_dir).resolve()))
        except OSError as error:
            return (
                f"{checkpoint} could not be pinned ({error.strerror}), so its run may prune it while {run_dir} needs "
                "it. If that run goes on, copy the checkpoint and name the copy in model.init."
            )
    return None


def unpin(checkpoint: str | Path, run_dir: str | Path) -> None:
    if file := lasting_file(checkpoint, run_dir):
        with suppress(OSError):
            file.unlink()


@contextmanager
def pinned(source: str | Path, purpose: str) -> Iterator[None]:
    """Keeps a checkpoint, or a run's newest, while this process reads it. Any other path is left alone."""
    file, done = None, threading.Event()
    with suppress(OSError, ValueError):  # A read-only folder is read without a pin.
        path = Path(source).expanduser()
        steps = by_step((path / "checkpoints" if (path / "checkpoints").is_dir() else path).glob("step-*"))
        if file := _file(steps[max(steps)] if steps else path, uuid.uuid4().hex[:16] + _READER):
            file.write_bytes(os.fsencode(f"{purpose}, process {os.getpid()} on {socket.gethostname()}"))
            threading.Thread(target=_renew, args=(file, done), name="pin", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        if file:
            with suppress(OSError):
                file.unlink()


def pins_of(checkpoint: Path) -> list[Pin]:
    return [Pin(file) for file in _files_of(checkpoint) if not _has_lapsed(file)]


def clear_lapsed(checkpoint: Path) -> None:
    for file in filter(_has_lapsed, _files_of(checkpoint)):
        file.unlink(missing_ok=True)


def _files_of(checkpoint: Path) -> list[Path]:
    return sorted(file for file in checkpoint.parent.iterdir() if file.name.startswith(f"pin-{checkpoint.name}-"))


def _has_lapsed(file: Path) -> bool:
    try:
        return file.suffix == _READER and time.time() - file.stat().st_mtime > LEASE_S
    except FileNotFoundError:
        return True


def _renew(file: Path, done: threading.Event) -> None:
    while not done.wait(LEASE_S / 20):
        with suppress(OSError):
            os.utime(file)


def lasting_file(checkpoint: str | Path, run_dir: str | Path) -> Path | None:
    return _file(Path(checkpoint).expanduser(), checksum(os.fsencode(Path(run_dir).resolve())))


def _file(checkpoint: Path, name: str) -> Path | None:
    real = Path(os.path.realpath(checkpoint))
    in_a_run = real.parent.name == "checkpoints" or os.path.exists(real.parent / ".has-saved")
    return real.with_name(f"pin-{real.name}-{name}") if in_a_run and step_of(real) is not None else None
