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
from ..data.chat.table import ChatTable
from ..data.checksums import CHECKSUMS
from ..data.indexed import HEADER, IndexedShard
from ..data.prepared import CONVERSATIONS, RECORD, Prepared, read_record, shard_files
from ..storage.locations import Location

SUFFIXES = (RECORD, CHECKSUMS, ".bin", ".idx")


def check_name(name: str, count: int | None) -> None:
    """Training would mix, or overlook, what a run with another --shard has left under the same name."""
    if os.path.basename(name) in ("", ".", ".."):
        raise Refusal(f"--output {name!r} is a folder. Give the start of the files' names, such as corpus/web.")
    if name.endswith(SUFFIXES):
        raise Refusal(f"--output {name!r} gets .bin and .idx added. Give it without its ending.")
    others = [file for file in shard_files(name) if int(file[-9:-4]) != count]
    others += [f"{name}.idx"] * (count is not None and os.path.exists(f"{name}.idx"))
    if others:
        raise Refusal(
            f"{others[0]} is from a run with another number of shards. Delete that run's files, or change --output."
        )


def finished(prefix: str) -> Prepared | None:
    """Returns the record, if the files are all there and as long as it says."""
    try:
        record, sizes = read_record(prefix), (os.path.getsize(f"{prefix}.bin"), os.path.getsize(f"{prefix}.idx"))
        if (
            record
            and record.conversations
            and os.path.getsize(prefix + CONVERSATIONS) != record.conversations.header.end
        ):
            return None
    except (OSError, Refusal):
        return None
    return record if record and sizes == (record.bin_bytes, HEADER.size + 20 * sum(record.documents) + 8) else None


def is_intact(prefix: str, record: Prepared) -> bool:
    """Reads finished files whole, and compares them with their checksums."""
    try:
        (shard := IndexedShard(prefix)).verify_whole()
        if record.conversations:
            ChatTable(shard, record.conversations).verify_whole()
    except Refusal:
        return False
    return True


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
def staged(prefix: str, suffixes: tuple[str, ...] = SUFFIXES) -> Iterator[list[IO[bytes]]]:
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
