"""A config that Ithaca stored in a run's folder means that folder, also after it was copied or moved."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .stored import CONFIG, MANIFEST, newest_first, stored_config, value_at


def in_its_own_folder(data: Any, file: Path) -> Any:
    """Returns the content of a config file, with `run.dir` following the file. A `run.dir` that was edited stays."""
    run = data.get("run") if isinstance(data, Mapping) else None
    if not (isinstance(run, Mapping) and isinstance(written := run.get("dir"), str)):
        return data
    with suppress(OSError, ValueError):
        if (folder := _folder_for(file, written)) and os.path.realpath(folder) != os.path.realpath(written):
            return {**data, "run": {**run, "dir": str(folder)}}
    return data


def _folder_for(file: Path, written: str) -> Path | None:
    folder = Path(os.path.normpath(file.resolve().parent if file.is_symlink() else file.parent))
    place = Path(os.path.abspath(folder))
    if file.name == CONFIG and (folder / MANIFEST).exists():
        if _stored_dir(folder) not in (written, None):
            return None
        for depth, parent in enumerate(place.parents[:2], 2):  # It may be in `checkpoints/set-aside`.
            if parent.name == "checkpoints":
                return _up(folder, depth)
        return Path("runs", place.name)  # A checkpoint that was copied out has no run, and is not the original's.
    if place.name in ("slurm", "ui") and file.name.startswith("config") and (place.parent / CONFIG).exists():
        folder = _up(folder, 1)
    elif file.name != CONFIG:
        return None
    if saved := newest_first(folder):
        return folder if written in map(_stored_dir, saved) else None
    return folder if (folder / "metrics.jsonl").exists() and Path(written, CONFIG).exists() else None


def _up(folder: Path, levels: int) -> Path:
    return Path(os.path.normpath(folder.joinpath(*[os.pardir] * levels)))


def _stored_dir(checkpoint: Path) -> str | None:
    return value_at(stored_config(checkpoint), "run.dir")
