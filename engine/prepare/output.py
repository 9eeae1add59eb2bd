"""Writes a shard's files under hidden names, and renames them. The index, which makes them a corpus, comes last."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import xxhash

from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.textfiles import replace_file
from ..data.checksums import CHECKSUMS
from ..data.prepared import CONVERSATIONS, RECORD
from ..storage.locations import Location

SUFFIXES = (RECORD, CHECKSUMS, ".bin", ".idx")


def copy_name(name: str, files: dict[str, bytes]) -> str | None:
    """Names the folder for a tokenizer's files after their content, so that shards never disagree about it."""
    digests = sorted((relative, xxhash.xxh3_64_hexdigest(content)) for relative, content in files.items())
    return f"{os.path.basename(name)}.tokenizer-{xxhash.xxh3_64_hexdigest(ascii(digests).encode())}" if files else None


def keep_copy(name: str, files: dict[str, bytes]) -> None:
    """Any number of shards may do this at once: each file appears whole."""
    folder = Path(name).parent / (copy_name(name, files) or "")
    for relative, content in files.items():
        write_unless_there(folder / relative, content)


def write_unless_there(path: Location, content: bytes) -> None:
    try:
        if path.is_file() and path.read_bytes() == content:
            return
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        else:
            path.write_bytes(content)  # An object appears whole.
    except OSError as error:
        raise Failure(f"Cannot write {path}: {error.strerror}. Mend that, and run the command again.") from None


@contextmanager
def staged(prefix: str, suffixes: tuple[str, ...]) -> Iterator[list[IO[bytes]]]:
    """Yields a file for each suffix. If the block succeeds they take their names; otherwise they go."""
    folder = Path(prefix).parent
    partials = [folder / f".{Path(prefix).name}{suffix}.partial" for suffix in suffixes]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = _claim(folder / f".{Path(prefix).name}.lock", prefix)
    except OSError as error:
        raise Refusal(f"Cannot write in {folder}: {error.strerror}. Choose another --output.") from None
    try:
        with ExitStack() as stack:
            files: list[IO[bytes]] = [stack.enter_context(open(partial, "w+b")) for partial in partials]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        Path(f"{prefix}.idx").unlink(missing_ok=True)  # The old index must never describe the new tokens.
        Path(prefix + CONVERSATIONS).unlink(missing_ok=True)
        for partial, suffix in zip(partials, suffixes, strict=True):
            partial.replace(prefix + suffix)
    except OSError as error:
        raise Failure(f"Cannot write {prefix}.bin: {error.strerror}. Mend that, and run the command again.") from None
    finally:
        with lock:
            for path in (*partials, Path(lock.name)):
                path.unlink(missing_ok=True)


def _claim(path: Path, prefix: str) -> IO[bytes]:
    """The lock goes with its process, so what a killed run left is simply written over."""
    file = path.open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # Its last holder may have just removed it.
    except OSError as error:
        is_ours = error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT)  # Some file systems have no locks.
    if not is_ours:
        file.close()
        raise Refusal(f"Another `ithaca prepare` is writing {prefix}. Wait for it, or change --output.")
    return file
