"""A config that Ithaca stored in a run's folder means that folder, also after it was copied or moved."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Refusal
from ..storage.checkpoints import CONFIG, MANIFEST, newest_first
from ..storage.locations import Location, lies_in
from .stored import stage_folders, stored_config, value_at


def in_its_own_folder(data: Any, file: Path) -> Any:
    """Returns the content of a config file, with `run.dir` following the file. A `run.dir` that was edited stays."""
    run = data.get("run") if isinstance(data, Mapping) else None
    if not (isinstance(run, Mapping) and isinstance(written := run.get("dir"), str)):
        return data
    with suppress(OSError, ValueError, Refusal):
        if isinstance(elsewhere := value_at(data, "checkpoint.dir"), str) and _is_of_a_checkpoint(file):
            if lies_in(file, elsewhere):
                return data
            if value_at(stored_config(file.resolve().parent), "checkpoint.dir") == elsewhere:
                data = {**data, "checkpoint": {**data["checkpoint"], "dir": None}}  # A copy leaves the original alone.
        if os.path.realpath(file.resolve().parent) == os.path.realpath(written):
            return data
        folder = _recipe_folder(file, written) if data.get("stages") else _folder_for(file, written)
        if folder and os.path.realpath(folder) != os.path.realpath(written):
            return {**data, "run": {**run, "dir": str(folder)}}
    return data


def _is_of_a_checkpoint(file: Path) -> bool:
    return file.name == CONFIG and (file.resolve().parent / MANIFEST).exists()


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


def _recipe_folder(file: Path, written: str) -> Path | None:
    folder = _up(file.parent, int(file.parent.name == "slurm"))
    if not file.name.startswith("config"):
        return None
    saved = ((stage.name, path) for stage in stage_folders(folder) for path in newest_first(stage))
    return folder if any(_stored_dir(path) == os.path.join(written, name) for name, path in saved) else None


def _up(folder: Path, levels: int) -> Path:
    return Path(os.path.normpath(folder.joinpath(*[os.pardir] * levels)))


def _stored_dir(checkpoint: Location) -> str | None:
    return value_at(stored_config(checkpoint), "run.dir")
