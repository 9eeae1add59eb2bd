"""Names the files of a run, and lists its checkpoints. The config's loader needs both, so they lie below it."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from ...parallel_state.errors import Refusal
from .locations import Location, in_bucket, is_present, locate, read_range

MANIFEST, CONFIG, STATE = "manifest.json", "config.yaml", "state.json"
CHECKPOINTS = "checkpoints"
LINK = ".checkpoint-dir"  # This file in a run's folder names its `checkpoint.dir`, if it has one.
HAS_SAVED = ".has-saved"  # This file outlasts the checkpoints beside it, or those that its run's `LINK` names.
STAGES = ".stages"  # This file in a recipe's `checkpoint.dir` has its stages' names, one to a line.
UNFINISHED = ".unfinished-"  # With a checkpoint's name, it marks one that is being written or removed.
MAX_MANIFEST_BYTES = 64 * 2**20


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(path: Location) -> int | None:
    match = re.fullmatch(r"step-([0-9]{6,19})", path.name)
    return int(match[1]) if match else None


def rollback_marker(step: int) -> str:
    """Names the file, among a run's checkpoints, that says that a rollback is done."""
    return f"rolled-back-to-{step_name(step)}"


def first_line(body: bytes) -> bytes:
    """This line holds a manifest's checksum. Every format keeps it, so that a newer one never looks corrupt."""
    return f'{{"checksum": "{xxhash.xxh3_64_hexdigest(body)}",\n'.encode()


def is_sealed(manifest: bytes) -> bool:
    body = manifest.partition(b"\n")[2]
    return manifest == first_line(body) + body


def has_whole_manifest(checkpoint: Location) -> bool:
    return is_present(checkpoint / MANIFEST) and is_sealed(read_small(checkpoint / MANIFEST))


def checkpoints_of(run: Location) -> Location:
    """Returns the folder of a run's checkpoints. Any other folder stays as it is."""
    if isinstance(run, Path) and is_present(run / LINK):
        named = os.fsdecode(read_small(run / LINK)).strip("\r\n")
        return locate(named) if in_bucket(named) else run / named
    return run / CHECKPOINTS if is_present(run / CHECKPOINTS) else run


def entries_of(folder: Location) -> list[Location]:
    """Unlike a glob, this raises if the folder cannot be read: "no checkpoints" would restart the run."""
    try:
        return sorted(folder.iterdir(), key=str)
    except FileNotFoundError:
        if folder.is_symlink():
            raise
        return []


def saved_among(entries: Sequence[Location]) -> dict[int, Location]:
    """Returns the checkpoints among a folder's entries, oldest first."""
    names, found = {entry.name for entry in entries}, {}
    for entry in entries:
        if (step := step_of(entry)) is not None and (UNFINISHED + entry.name not in names or has_whole_manifest(entry)):
            found[step] = entry
    return dict(sorted(found.items()))


def newest_first(run: Location) -> list[Location]:
    """Returns a run's checkpoints. A folder that cannot be read has none; whatever opens the run says why."""
    with suppress(OSError, ValueError, Refusal):
        return list(reversed(saved_among(entries_of(checkpoints_of(run))).values()))
    return []


def resumed_from(run: Location, rollback_to: str | None) -> Location | None:
    """Returns the checkpoint that a start will resume from, unless that is corrupt."""
    saved = newest_first(run)
    if saved and rollback_to and (number := re.fullmatch(r"(?:step-)?([0-9]{1,19})", Path(rollback_to).name)):
        is_done = (saved[0].parent / rollback_marker(int(number[1]))).exists()
        saved = [path for path in saved if is_done or step_of(path) == int(number[1])]
    return next(iter(saved), None)


def read_small(path: Location) -> bytes:
    """Anything but a regular file is empty, since opening a pipe would block for ever."""
    with suppress(FileNotFoundError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return read_range(path, 0, min(status.st_size, MAX_MANIFEST_BYTES))
    return b""
