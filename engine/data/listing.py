"""Lists each folder, on a disk or in a bucket, once, however many sources and shards ask about it."""

import os
import stat
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...parallel_state.errors import Failure, Refusal
from ..storage.bucket_path import BucketPath
from ..storage.locations import in_bucket


class Stamp(NamedTuple):
    """Tells one version of a file from another. Only an object in a bucket has an ETag."""

    size: int
    changed_ns: int
    etag: str = ""


class Listing:
    """It shows the files as they were when it first looked. Any thread may use it."""

    def __init__(self) -> None:
        self._listed: dict[str, list[str]] = {}  # For the start of a path, it has the sorted paths that start so.
        self._stamps: dict[str, Stamp] = {}
        self._lock = threading.Lock()

    def starting(self, start: str) -> list[str]:
        """Returns the paths that start with this text: in the same folder on a disk, and at any depth in a bucket."""
        paths = self._in_bucket(start) if in_bucket(start) else self._in_folder(start[: start.rfind("/") + 1])
        first = bisect_left(paths, start)
        return paths[first : bisect_left(paths, True, first, key=lambda path: not path.startswith(start))]

    def stamp(self, path: str) -> Stamp | None:
        """Returns None unless it is a file."""
        if in_bucket(path):
            self._in_bucket(path)
            return self._stamps.get(path)
        try:
            status = os.stat(path)
        except OSError:
            return None
        return Stamp(status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None

    def has(self, path: str) -> bool:
        """A broken link counts, so that it is reported and not passed over."""
        return bool(self.stamp(path)) if in_bucket(path) else os.path.lexists(path)

    def of_buckets(self) -> tuple[list[str], dict[str, tuple[int, int, str]]]:
        """Returns what has been listed in buckets, for other ranks to `learn`."""
        return [*filter(in_bucket, self._listed)], {path: stamp[:] for path, stamp in self._stamps.items()}

    def learn(self, starts: list[str], objects: dict[str, tuple[int, int, str]]) -> None:
        self._stamps |= {path: Stamp(*stamp) for path, stamp in objects.items()}
        self._listed |= dict.fromkeys(starts, sorted(self._stamps))

    def _in_folder(self, folder: str) -> list[str]:
        with self._lock:
            if folder not in self._listed:
                try:
                    names = os.listdir(folder or ".")
                except OSError:  # As for a glob, a folder that cannot be listed has no matches.
                    names = []
                self._listed[folder] = sorted(folder + name for name in names)
            return self._listed[folder]

    def _in_bucket(self, start: str) -> list[str]:
        """`start` is spelled `s3://BUCKET/...`, as `BucketPath` prints it."""
        for end in range(len(start), len("s3://"), -1):
            if (listed := self._listed.get(start[:end])) is not None:
                return listed
        bucket, _, key = start.removeprefix("s3://").partition("/")
        with refusing("list", start):
            found = {
                f"s3://{bucket}/{name}": Stamp(status.st_size, int(status.st_mtime) * 10**9, status.etag)
                for name, status in BucketPath(bucket).files(key)
            }
        with self._lock:
            self._stamps |= found
            return self._listed.setdefault(f"s3://{bucket}/{key}", sorted(found))


@contextmanager
def refusing(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = "the address and the access to it" if in_bucket(path) else "the file and its permissions"
        kind = Failure if isinstance(error, TimeoutError) else Refusal  # A restart may outlast an outage.
        raise kind(f"Cannot {verb} {path}: {error.strerror or error}. Check {what}.") from None
