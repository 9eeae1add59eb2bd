"""A run's `checkpoints/` folder. Each change to it is one rename, so a kill at any moment leaves it in order."""

import os
import re
import shutil
from itertools import count
from pathlib import Path

from ...parallel_state.errors import Failure, Refusal
from .files import flush, rename, write_whole
from .manifest import INDEX, MANIFEST, step_name, step_of

MILESTONE = "milestone"  # an empty file in a checkpoint that is kept for good
_SCRATCH = ".scratch-"  # saves that are not yet whole, and checkpoints on their way out


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.aside = path / "set-aside"
        self._has_saved = path / ".has-saved"

    def steps(self) -> dict[int, Path]:
        """The checkpoints, oldest first."""
        found = {step: entry for entry in _entries(self.path) if (step := step_of(entry)) is not None}
        return dict(sorted(found.items()))

    def set_aside_entries(self) -> list[Path]:
        return _entries(self.aside)

    def ever_had_one(self) -> bool:
        return bool({self._has_saved, self.aside} & set(_entries(self.path)))

    def scratch(self, name: str) -> Path:
        return self.path / f"{_SCRATCH}{name}"

    def clear_scratch(self) -> None:
        for entry in _entries(self.path):
            if entry.name.startswith(_SCRATCH):
                # A killed job's last rank may still be writing here. What stays is harmless, and goes next time.
                shutil.rmtree(entry, ignore_errors=True)

    def publish(self, scratch: Path, step: int) -> None:
        flush(scratch)
        rename(scratch, self.path / step_name(step))
        if not self._has_saved.exists():
            self.mark(self._has_saved)

    def prune(self, keep: int) -> None:
        for path in list(self.steps().values())[:-keep]:
            if not path.is_symlink() and MILESTONE not in os.listdir(path):
                rename(path, _unused(self.scratch(f"old-{path.name}")))
        self.clear_scratch()

    def set_aside(self, path: Path, reason: str) -> Path:
        self.aside.mkdir(exist_ok=True)
        target = _unused(self.aside / f"{reason}-{path.name}")
        rename(path, target)
        return target

    def rollback_marker(self, step: int) -> Path:
        return self.path / f"rolled-back-to-{step_name(step)}"

    def rollback_target(self, name: str) -> tuple[int, Path | None]:
        """The step that `checkpoint.rollback_to` names, and its checkpoint, unless that rollback has been done."""
        key, match = f"checkpoint.rollback_to={name}", re.fullmatch(r"(?:step-)?([0-9]{1,19})", Path(name).name)
        if not match or (Path(name).parent.name and Path(name).parent.resolve() != self.path.resolve()):
            raise Refusal(f"{key} is not a checkpoint of {self.path.parent}; give a name such as step-000500")
        if self.rollback_marker(step := int(match[1])).exists():
            return step, None
        if step not in (steps := self.steps()):
            names = ", ".join(path.name for path in steps.values()) or "none"
            raise Refusal(f"{key}: {self.path} has no such checkpoint; choose one that it has: {names}")
        return step, steps[step]

    def roll_back(self, step: int) -> list[Path]:
        """The marker comes last: after a kill in the middle, the next start does the rest."""
        moved = [self.set_aside(path, "rolled-back") for later, path in reversed(self.steps().items()) if later > step]
        self.mark(self.rollback_marker(step))
        return moved

    @staticmethod
    def mark(path: Path) -> None:
        write_whole(path, b"")
        flush(path.parent)


def folder_of(path: Path) -> CheckpointFolder:
    """For a run's folder, or the `checkpoints` in it."""
    inner = path / "checkpoints"
    return CheckpointFolder(inner if os.path.lexists(inner) else path)


def find_checkpoints(path: Path) -> list[Path]:
    """The checkpoint that `path` is, or those of the run that it is, oldest first."""
    path = path.expanduser()
    try:
        if not path.is_dir():
            raise Refusal(
                f"{path} is not a folder; give a run's folder, or a checkpoint such as checkpoints/step-000500"
            )
        if paths := list(folder_of(path).steps().values()):
            return paths
        if step_of(path) is not None or {MANIFEST, INDEX} & set(os.listdir(path)):
            return [path]
    except OSError as error:
        raise Failure(f"{path} cannot be read: {error}. Check its permissions and its disk") from error
    raise Refusal(f"{path} holds no checkpoint; give the folder of a run that has saved one, or a checkpoint's folder")


def _entries(folder: Path) -> list[Path]:
    """Unlike a glob, this raises if the folder cannot be read: "no checkpoints" would restart the run."""
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        if folder.is_symlink():
            raise
        return []


def _unused(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}.{number}") if number > 1 else path for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))
