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
from ..storage.checkpoints import CHECKPOINTS, HAS_SAVED, newest_first, step_of
from ..storage.locations import Location, in_bucket, is_present, locate
from .files import reading, write_whole
from .holder import FOLDER
from .manifest import checksum

LEASE_S = 600  # A reader's pin lapses this long after its last renewal. That allows for clocks that differ.
_READER = ".reader"


class Pin(NamedTuple):
    file: Location

    @property
    def holder(self) -> str:
        with suppress(Failure), reading(self.file) as stream:
            return os.fsdecode(stream.read(1024))
        return "an unknown holder"

    @property
    def is_lasting(self) -> bool:
        return self.file.suffix != _READER


def pin(checkpoint: str | Location, run_dir: str | Path) -> str | None:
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


def unpin(checkpoint: str | Location, run_dir: str | Path) -> None:
    if file := lasting_file(checkpoint, run_dir):
        with suppress(OSError):
            file.unlink()


@contextmanager
def pinned(source: str | Location, purpose: str) -> Iterator[None]:
    """Keeps a checkpoint, or a run's newest, while this process reads it. Any other path is left alone."""
    file, done = None, threading.Event()
    with suppress(OSError, ValueError):  # A read-only folder is read without a pin.
        path, holder = locate(source), os.fsencode(f"{purpose}, process {os.getpid()} on {socket.gethostname()}")
        if file := _file(next(iter(newest_first(path)), path), uuid.uuid4().hex[:16] + _READER):
            file.write_bytes(holder)
            threading.Thread(target=_renew, args=(file, holder, done), name="pin", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        if file:
            with suppress(OSError):
                file.unlink()


def pins_of(checkpoint: Location) -> list[Pin]:
    return [Pin(file) for file in _files_of(checkpoint) if not _has_lapsed(file)]


def clear_lapsed(checkpoint: Location) -> None:
    for file in filter(_has_lapsed, _files_of(checkpoint)):
        file.unlink(missing_ok=True)


def _files_of(checkpoint: Location) -> list[Location]:
    files = (file for file in checkpoint.parent.iterdir() if file.name.startswith(f"pin-{checkpoint.name}-"))
    return sorted(files, key=str)


def _has_lapsed(file: Location) -> bool:
    try:
        return file.suffix == _READER and time.time() - file.stat().st_mtime > LEASE_S
    except FileNotFoundError:
        return True


def _renew(file: Location, holder: bytes, done: threading.Event) -> None:
    while not done.wait(LEASE_S / 20):
        with suppress(OSError):
            os.utime(file) if isinstance(file, Path) else file.write_bytes(holder)


def lasting_file(checkpoint: str | Location, run_dir: str | Path) -> Location | None:
    return _file(locate(checkpoint), checksum(os.fsencode(Path(run_dir).resolve())))


def _file(checkpoint: Location, name: str) -> Location | None:
    real = checkpoint if in_bucket(checkpoint) else Path(os.path.realpath(str(checkpoint)))
    if step_of(real) is None:
        return None
    with suppress(OSError):  # If that cannot be told, writing the pin says why.
        if not (real.parent.name == CHECKPOINTS or any(is_present(real.with_name(it)) for it in (HAS_SAVED, FOLDER))):
            return None
    return real.with_name(f"pin-{real.name}-{name}")
