"""Reads files that may be corrupt or forged, and writes files that outlive a power cut."""

import errno
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count, filterfalse
from pathlib import Path
from typing import Any, BinaryIO

from ...parallel_state.errors import Failure, Refusal

MAX_INDEX_BYTES = 2**30  # This limits both Ithaca's index of the chunks and torch's.


class CorruptCheckpoint(Refusal):
    """A file is not what was saved. A file that merely cannot be read just now is a plain `Failure`."""


@contextmanager
def explained(what: str, way_out: str, kind: type[Failure] = Failure) -> Iterator[None]:
    """Turns an `OSError` into an error that says what failed, why, and what to do."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename and str(error.filename) not in what.split() else ""
        raise kind(f"{what}: {error.strerror or error}{where}. {way_out}") from error


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    with explained(f"{path} cannot be read", "Check its permissions and its disk, then try again"):
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would block for ever.
                raise CorruptCheckpoint(f"{path} is not a regular file")
            # By default, Lustre and NFS would fill a buffer of megabytes for each small header.
            with path.open("rb", buffering=8192) as file:
                yield file
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{path} is missing") from None


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def read_whole(path: Path, limit: int) -> bytes:
    with reading(path) as file:
        if (size := size_of(file)) > limit:
            raise CorruptCheckpoint(f"{path} has {size:,} bytes, and the limit for such a file is {limit:,}")
        return file.read()


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2).encode() + b"\n")


def flush(path: Path) -> None:
    """For a folder, this makes its entries durable. Some network filesystems do that unasked, and refuse the call."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def check_renaming(probe: Path, renamed: Path, way_out: str) -> None:
    """Some mounted buckets write files but cannot rename a folder. Neither path may exist, and neither is left."""
    probe.mkdir(parents=True)
    try:
        (probe / "file").write_bytes(b"")
        try:
            probe = probe.rename(renamed)
        except OSError as error:
            raise Refusal(
                f"{probe.parent} cannot rename a folder ({error.strerror}), which a save needs to appear whole; a "
                f"mounted bucket often cannot. {way_out}"
            ) from None
    finally:
        shutil.rmtree(probe, ignore_errors=True)


def free_name(path: Path, prefix: str = "", is_taken: Callable[[Path], bool] = os.path.lexists) -> Path:
    """Returns `path` if it is free, or else `prefix` (by default `name.`) with the first free number from 2 on."""
    prefix = prefix or f"{path.name}."
    numbered = (path.with_name(f"{prefix}{number}") for number in count(2))
    return next(filterfalse(is_taken, chain([path], numbered)))


def lies_in(path: str | Path, folder: str | Path) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def rename(source: Path, target: Path) -> None:
    source.rename(target)
    for folder in {target.parent, source.parent}:
        flush(folder)
