"""Keeps the counts of long documents between starts, in the user's cache folder. Losing them only costs a scan."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

MOST_BYTES = 2**30
_DIGEST_BYTES = 16


def load_counts(key: str) -> bytes | None:
    """Returns None for counts that are missing or damaged."""
    with suppress(OSError):
        stored = (path := _path(key)).read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key, counts := stored[_DIGEST_BYTES:]):
            with suppress(OSError):
                path.touch()  # Those that were used last are kept longest.
            return counts
    return None


def store_counts(by_key: Mapping[str, bytes]) -> None:
    """A folder that is read-only or full is no error."""
    with suppress(OSError):
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        for key, counts in by_key.items():
            (unfinished := _folder() / uuid.uuid4().hex).write_bytes(_digest(key, counts) + counts)
            unfinished.replace(_path(key))
    with suppress(OSError):
        room = MOST_BYTES
        for path in sorted(_folder().iterdir(), key=lambda path: -path.stat().st_mtime_ns):
            if (room := room - path.stat().st_size) < 0:
                path.unlink()


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ithaca", "long-documents")


def _path(key: str) -> Path:
    return _folder() / _digest(key, b"").hex()


def _digest(key: str, counts: bytes) -> bytes:
    return xxhash.xxh3_128_digest(os.fsencode(key) + counts)
