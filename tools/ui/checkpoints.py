"""Lists a run's checkpoints, in its folder or in its `checkpoint.dir`. Of each, only the manifest is read."""

import os
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ...engine.checkpoint.contents import Contents
from ...engine.checkpoint.folder import MILESTONE
from ...engine.storage.checkpoints import CHECKPOINTS, LINK, MANIFEST, checkpoints_of, entries_of, saved_among
from ...engine.storage.locations import Location
from ...parallel_state.errors import Failure
from .background import Polled
from .folder import RunsFolder

Saved = dict[int, Location]  # The oldest comes first.


def saved_in(folder: RunsFolder, run: Path, version: object) -> Saved | None:
    """Returns None if they cannot be seen from here. A bucket is listed anew whenever `version` changes."""
    with suppress(OSError, ValueError, Failure):
        if not os.path.lexists(link := run / LINK):
            return saved_among(folder.entries(run / CHECKPOINTS)) if folder.contains(run / CHECKPOINTS) else None
        if folder.contains(link) and link.stat().st_uid == os.getuid():  # Another user's could lead anywhere.
            place = checkpoints_of(run)
            return _list(place) if isinstance(place, Path) else _in_bucket(run, version).latest()
    return None


def describe(step: int, path: Location, folder: RunsFolder, run: Path) -> dict[str, Any]:
    try:
        if not isinstance(path, Path):
            return {"step": step} | _manifest(path, folder.changed_at(run / LINK))
        if not (folder.contains(path / MANIFEST) or os.path.lexists(run / LINK)) or not (path / MANIFEST).is_file():
            return {"step": step, "problem": f"it has no {MANIFEST}"}
        return {"step": step} | _manifest(path, path.stat().st_mtime)
    except (Failure, OSError) as error:
        return {"step": step, "problem": str(error)}


def _list(place: Location) -> Saved:
    return saved_among(entries_of(place))


@lru_cache(maxsize=256)
def _in_bucket(run: Path, version: object) -> Polled[Saved | None]:
    return Polled(partial(_list, checkpoints_of(run)), None)


@lru_cache(maxsize=1024)
def _manifest(path: Location, version: float) -> dict[str, Any]:
    manifest = (contents := Contents.in_run(path)).manifest
    size, is_milestone = sum(contents.file_sizes().values()), (path / MILESTONE).exists()
    return {
        "saved_at": manifest.saved_at.timestamp(),
        "ranks": manifest.ranks,
        "bytes": size,
        "milestone": is_milestone,
    }
