"""Tells other processes who holds a run's lock, and which error its last job ended with."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from ..storage.locations import Location

FOLDER = ".lock"
ERROR = "error.txt"  # This file in `FOLDER` counts only if it is no older than the holder's last heartbeat.


def identity(pid: int, folder: Location) -> dict[str, Any]:
    """Returns what a record needs so that its process can be found again."""
    return {"place": place_of(folder), "pid": pid, "started": start_time(pid)}


def is_alive(record: dict[str, Any], folder: Location) -> bool | None:
    """Returns None if the record's process cannot be seen from here."""
    if (place := place_of(folder)) is None or record.get("place") != place:
        return None
    return record.get("started") is not None and start_time(record.get("pid")) == record["started"]


def is_copied(record: dict[str, Any], folder: Path) -> bool:
    """Tells whether the record was written in another folder, on whichever node."""
    with suppress(OSError):
        inode = str(record.get("place")).rpartition(" ")[2]
        return inode.isdecimal() and int(inode) != folder.stat().st_ino
    return False


def note_error(run_dir: str, message: str) -> None:
    """Leaves the error for those who watch the folder. A run that has never started gets no folder for it."""
    with suppress(OSError):
        Path(run_dir, FOLDER, ERROR).write_text(message, "utf-8", "replace")


def turns(folder: Location) -> list[int]:
    return [int(entry.name) for entry in folder.iterdir() if entry.name.isdecimal()]


def parse_record(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError, RecursionError):  # Its holder is writing it, or died doing so.
        return {}


def place_of(folder: Location) -> str | None:
    """Two processes get the same text only if they can see each other, and mean the same folder rather than a copy."""
    try:
        boot, pids = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
    which = folder.stat().st_ino if isinstance(folder, Path) else xxhash.xxh3_64_intdigest(str(folder).encode())
    return f"{socket.gethostname()} {boot} {pids} {os.getuid()} {which}"


def start_time(pid: Any) -> str | None:
    """Tells a process from a later one with the same id. Unlike psutil's figure, it stays when the clock is set."""
    try:
        fields = Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()
    except (OSError, ValueError, TypeError, OverflowError):
        return None
    return None if fields[0] in "ZX" else fields[19]
