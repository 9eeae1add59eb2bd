"""Reads files that may be corrupt or forged, and writes files that outlive a power cut, on a disk or in a bucket."""

import errno
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count, filterfalse
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from ...parallel_state.errors import Failure, Refusal
from ..storage.bucket_path import MOST_COPIED_BYTES, BucketPath
from ..storage.locations import Location, is_present

MAX_INDEX_BYTES = 2**30  # This limits both Ithaca's index of the chunks and torch's.

L = TypeVar("L", bound=Location)


class CorruptCheckpoint(Refusal):
    """A file is not what was saved. A file that merely cannot be read just now is a plain `Failure`."""


@contextmanager
def explained(what: str, way_out: str, kind: type[Failure] = Failure) -> Iterator[None]:
    """Turns an `OSError` into an error that says what failed, why, and what to do."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename and str(error.filename) not in what.split() else ""
        # A restart may outlast a server's outage, but brings no bucket that does not exist.
        kind = {errno.ETIMEDOUT: Failure, errno.ENXIO: Refusal}.get(error.errno or 0, kind)
        raise kind(f"{what}: {error.strerror or error}{where}. {way_out}") from error


@contextmanager
def _accessing(path: Location) -> Iterator[None]:
    with explained(f"{path} cannot be read", "Check its permissions and its storage, then try again"):
        try:
            if isinstance(path, Path) and not stat.S_ISREG(path.stat().st_mode):  # A pipe would block for ever.
                raise CorruptCheckpoint(f"{path} is not a regular file")
            yield
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{path} is missing") from None


@contextmanager
def reading(path: Location) -> Iterator[BinaryIO]:
    # By default, Lustre and NFS would fill a buffer of megabytes for each small header.
    with _accessing(path), path.open("rb", buffering=8192) as file:
        yield file


def size_of(file: BinaryIO) -> int:
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def check_size(path: Location, saved: int) -> None:
    with _accessing(path):
        if (size := path.stat().st_size) != saved:
            raise CorruptCheckpoint(f"{path} has {size:,} bytes, but was saved with {saved:,}")


def read_whole(path: Location, limit: int) -> bytes:
    with reading(path) as file:
        if (size := size_of(file)) > limit:
            raise CorruptCheckpoint(f"{path} has {size:,} bytes, and the limit for such a file is {limit:,}")
        return file.read()


def read_part(path: Location, start: int, length: int) -> np.ndarray:
    """In a bucket it takes one request."""
    with _accessing(path):
        if isinstance(path, BucketPath):
            content = np.frombuffer(path.read_range(start, length), np.uint8).copy()
        else:
            with path.open("rb", buffering=8192) as file:
                file.seek(start)
                room = np.empty(length, np.uint8)
                content = room[: file.readinto(room.data)]  # type: ignore[attr-defined]
    if len(content) < length:
        raise CorruptCheckpoint(f"{path} is cut short")
    return content


@contextmanager
def writing(path: Location, mode: str = "wb") -> Iterator[BinaryIO]:
    with path.open(mode) as file:
        yield file  # type: ignore[misc]
        if isinstance(path, Path):
            file.flush()
            os.fsync(file.fileno())


def write_whole(path: Location, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def create(path: Location, content: bytes) -> None:
    """Raises `FileExistsError` where another writer came first, and leaves its file as it is."""
    if isinstance(path, BucketPath):
        return path.create(content)
    with writing(path, "xb") as file:
        file.write(content)


def write_json(path: Location, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2).encode() + b"\n")


def copy_file(source: Location, target: Location, tick: Callable[[], None] = lambda: None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, BucketPath) and isinstance(target, BucketPath) and source.stat().st_size <= MOST_COPIED_BYTES:
        return source.copy_to(target)
    with source.open("rb") as old, writing(target) as new:
        while block := old.read(2**24):
            new.write(block)
            tick()


def flush(path: Location) -> None:
    """For a folder, this makes its entries durable. Some network filesystems do that unasked, and refuse the call."""
    if isinstance(path, BucketPath):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def free_name(path: L, prefix: str = "", is_taken: Callable[[L], bool] = is_present) -> L:
    """Returns `path` if it is free, or else `prefix` (by default `name.`) with the first free number from 2 on."""
    prefix = prefix or f"{path.name}."
    names: Iterator[Any] = chain([path], (path.with_name(f"{prefix}{number}") for number in count(2)))
    return next(filterfalse(is_taken, names))


def rename(source: Location, target: Location) -> bool:
    """Returns False where a folder cannot be renamed: in a bucket, mounted or not."""
    if not (isinstance(source, Path) and isinstance(target, Path)):
        return False
    try:
        source.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EPERM, errno.EIO):
            return False
        raise
    return True
