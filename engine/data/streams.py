"""A data file's bytes, whatever it is compressed with."""

import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, cast

import zstandard

from ...parallel_state.errors import Refusal

CHUNK = 2**20
COMPRESSED = {".gz", ".gzip", ".zst", ".zstd"}
GZIP, ZSTD = b"\x1f\x8b", (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a frame to skip
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def suffix_of(path: str) -> str:
    """`.jsonl` for a.JSONL, a.jsonl.gz and a.jsonl.001 alike."""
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
    """The file as stored. What goes wrong while it is read or unpacked becomes a refusal."""
    try:
        with opener(path) as raw:
            yield raw
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise Refusal(f"{path} is damaged or cut short: {error}. Copy or download it again.") from None
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror or error}. Check the file and its permissions.") from None


def unpacked(raw: IO[bytes]) -> IO[bytes]:
    """The content from its start; `raw` itself if it is not compressed. The first bytes decide, not the name."""
    raw.seek(0)
    magic = raw.read(4)
    raw.seek(0)
    if magic.startswith(GZIP):
        return cast(IO[bytes], gzip.GzipFile(fileobj=raw, mode="rb"))
    return as_file(_unzstd(raw)) if magic in ZSTD else raw


def owns_whole(raw: IO[bytes], part: range) -> bool:
    """A file that cannot be entered in the middle belongs to the part that holds its middle byte."""
    size = raw.seek(0, io.SEEK_END)
    return size // 2 in part or size == 0


def between(raw: IO[bytes], start: int, stop: int) -> Iterator[bytes]:
    raw.seek(start)
    while start < stop and (chunk := raw.read(min(CHUNK, stop - start))):
        start += len(chunk)
        yield chunk


def as_file(chunks: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Chunks(chunks), 2**16)


def as_text(content: IO[bytes], encoding: str, errors: str) -> IO[str]:
    """With `\\n` ending each line. Unlike a bare TextIOWrapper, it does not close `content` when it is dropped."""
    return io.TextIOWrapper(as_file(iter(lambda: content.read(CHUNK), b"")), encoding, errors)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _unzstd(raw: IO[bytes]) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader takes a file that was cut short for a whole one."""
    context, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
    while packed := raw.read(1024):  # which unpacks to 32 MiB at most
        while packed:
            frame = frame or context.decompressobj()
            yield frame.decompress(packed)
            packed, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("it ends inside a zstd frame")
