"""Reads a data file's bytes, whatever it is compressed with."""

import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, cast

from ...parallel_state.errors import Refusal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 2**20
COMPRESSED = {".gz", ".gzip", ".zst", ".zstd"}
GZIP, ZSTD = b"\x1f\x8b", (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # A file of pzstd starts with a skippable frame.
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def suffix_of(path: str) -> str:
    """Returns `.jsonl` for a.JSONL, a.jsonl.gz and a.jsonl.001 alike."""
    suffixes = [suffix.lower() for suffix in PurePath(path).suffixes]
    return next((suffix for suffix in reversed(suffixes) if suffix not in COMPRESSED and not suffix[1:].isdigit()), "")


def open_local(path: str) -> IO[bytes]:
    if not os.path.isfile(path):
        raise Refusal(f"{path} is missing, or is a broken link, a pipe or a device. It must be readable as a file.")
    if os.path.getsize(path) < 1024 and Path(path).read_bytes().startswith(LFS_POINTER):
        raise Refusal(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    return open(path, "rb")


@contextmanager
def open_raw(path: str, opener: Callable[[str], IO[bytes]] = open_local) -> Iterator[IO[bytes]]:
    """Opens the file as it is stored. What goes wrong while it is read or unpacked becomes a refusal."""
    try:
        with opener(path) as raw:
            yield raw
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise Refusal(f"{path} is damaged or cut short: {error}. Copy or download it again.") from None
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror or error}. Check the file and its permissions.") from None


def unpacked(raw: IO[bytes]) -> IO[bytes]:
    """Returns the content from its start, or `raw` if it is not compressed. The first bytes decide, not the name."""
    raw.seek(0)
    magic = raw.read(4)
    raw.seek(0)
    if magic.startswith(GZIP):
        return cast(IO[bytes], gzip.GzipFile(fileobj=raw, mode="rb"))
    if magic in ZSTD:  # Files made with `zstd --long=31` need a larger window than the default.
        return cast(IO[bytes], zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31}))
    return raw


def peek(raw: IO[bytes]) -> tuple[str, str]:
    """Returns the encoding of the unpacked content, and its first characters."""
    head = unpacked(raw).read(4096)
    encoding = json.detect_encoding(head)
    return encoding, head.decode(encoding, "replace")


def count_newlines(raw: IO[bytes], start: int, stop: int) -> int:
    """Counts them in bytes `[start, stop)`, and leaves the file where it stood."""
    position = raw.tell()
    raw.seek(start)
    count = sum(raw.read(min(CHUNK, stop - at)).count(b"\n") for at in range(start, stop, CHUNK))
    raw.seek(position)
    return count


def owns_whole(raw: IO[bytes], part: range) -> bool:
    """A file that cannot be entered in the middle belongs to the part that holds its middle byte."""
    size = raw.seek(0, io.SEEK_END)
    return size // 2 in part or size == 0


class TextReader(io.TextIOWrapper):
    def close(self) -> None:
        """The file stays open when this reader is dropped, since it belongs to the caller."""
