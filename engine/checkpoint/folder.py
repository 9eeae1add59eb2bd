"""Manages a run's `checkpoints/` folder. Each change is one rename, so a kill at any moment leaves it in order."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ...parallel_state.errors import Failure, Refusal
from ..config.stored import by_step, newest_first, rollback_marker
from .files import CorruptCheckpoint, check_renaming, explained, flush, free_name, rename, write_whole
from .manifest import INDEX, MANIFEST, Contents, step_name, step_of
from .pins import clear_lapsed, pins_of

MILESTONE = "milestone"  # A checkpoint that has an empty file of this name is kept for good.
_SCRATCH = ".scratch-"  # This prefix hides saves that are not yet whole, and checkpoints that are being removed.


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.aside = path / "set-aside"
        self._has_saved = path / ".has-saved"

    def steps(self) -> dict[int, Path]:
        """Returns the checkpoints, oldest first."""
        return by_step(_entries(self.path))

    def set_aside_entries(self) -> list[Path]:
        return _entries(self.aside)

    def ever_had_one(self) -> bool:
        return bool({self._has_saved, self.aside} & set(_entries(self.path)))

    def scratch(self, name: str) -> Path:
        return self.path / f"{_SCRATCH}{name}"

    def clear_scratch(self, at_start: bool = False) -> None:
        """A whole save is never deleted. At a start it gets its name if it is the newest, and else it is set aside."""
        for entry, step in self.clear_unfinished().items():
            if at_start and step > max(self.steps(), default=-1):
                self.publish(entry, step)
            else:
                self.set_aside(entry, "unpublished")

    def clear_unfinished(self) -> dict[Path, int]:
        """Removes all scratch folders but whole, unpublished saves, and returns those with their steps."""
        whole = {}
        for entry in (entry for entry in _entries(self.path) if entry.name.startswith(_SCRATCH)):
            with suppress(Failure):  # What cannot be read just now stays.
                if (step := _step_if_whole(entry)) is None:
                    # A killed job's last rank may still be writing here. What stays is harmless, and goes next time.
                    shutil.rmtree(entry, ignore_errors=True)
                else:
                    whole[entry] = step
        return whole

    def check_renaming(self) -> None:
        self.clear_unfinished()  # The disk may be full of a killed job's save.
        way_out = "Choose a run.dir on a POSIX filesystem, and copy checkpoints from there"
        check_renaming(free_name(self.scratch("probe")), free_name(self.scratch("probed")), way_out)

    def publish(self, scratch: Path, step: int) -> None:
        flush(scratch)
        rename(scratch, self.path / step_name(step))
        if not self._has_saved.exists():
            self.mark(self._has_saved)

    def last_sound(self, sound_step: int) -> Path | None:
        """Returns the newest checkpoint up to the last step that is known to be sound."""
        return next((path for step, path in reversed(self.steps().items()) if step <= sound_step), None)

    def prune(self, keep: int, sound_step: int | None = None) -> None:
        """Spares the last sound checkpoint. If none is known to be sound, the oldest is the likeliest, and stays."""
        paths = list(self.steps().values())
        sound = None if sound_step is None else self.last_sound(sound_step) or next(iter(paths), None)
        for path in paths[:-keep]:
            clear_lapsed(path)
            if not (path == sound or path.is_symlink() or MILESTONE in os.listdir(path) or pins_of(path)):
                rename(path, old := free_name(self.scratch(f"old-{path.name}")))
                if pins_of(path):  # A reader pinned it between the check and the rename.
                    rename(old, path)
        self.clear_scratch()

    def set_aside(self, path: Path, reason: str) -> Path:
        self.aside.mkdir(exist_ok=True)
        target = free_name(self.aside / f"{reason}-{path.name.removeprefix(_SCRATCH)}")
        rename(path, target)
        return target

    def rollback_marker(self, step: int) -> Path:
        return self.path / rollback_marker(step)

    def rollback_target(self, name: str) -> tuple[int, Path | None]:
        """Returns the step that `checkpoint.rollback_to` names, and its checkpoint unless that rollback is done."""
        key, match = f"checkpoint.rollback_to={name}", re.fullmatch(r"(?:step-)?([0-9]{1,19})", Path(name).name)
        if not match or (Path(name).parent.name and Path(name).parent.resolve() != self.path.resolve()):
            raise Refusal(f"{key} is not a checkpoint of {self.path.parent}; give a name such as step-000500")
        if self.rollback_marker(step := int(match[1])).exists():
            return step, None
        if step not in (steps := self.steps()):
            names = ", ".join(path.name for path in steps.values()) or "none"
            raise Refusal(f"{key}: {self.path} has no such checkpoint; choose one that it has: {names}")
        for later, path in steps.items():
            if later > step and (pins := pins_of(path)):
                raise Refusal(
                    f"{key} would move {path}, which is pinned for {pins[0].holder}. If that still needs it, start a "
                    f"new stage instead, with model.init={steps[step]} and another run.dir; if not, delete "
                    f"{pins[0].file}"
                )
        return step, steps[step]

    def to_resume(self, rollback_to: str | None) -> Path | None:
        """Returns the checkpoint of a pending rollback, or else this folder if it has any checkpoint."""
        target = self.rollback_target(rollback_to)[1] if rollback_to else None
        return target or (self.path if self.steps() else None)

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
    """`path` is a run's folder, or the `checkpoints` in it."""
    inner = path / "checkpoints"
    return CheckpointFolder(inner if os.path.lexists(inner) else path)


def has_saved(run_dir: str) -> bool:
    return bool(newest_first(Path(run_dir)))


def find_checkpoints(path: Path) -> list[Path]:
    """Returns `path` alone if it is a checkpoint, or its checkpoints, oldest first, if it is a run."""
    path = path.expanduser()
    with explained(f"{path} cannot be read", "Check its permissions and its disk"):
        if not path.is_dir():
            raise Refusal(
                f"{path} is not a folder; give a run's folder, or a checkpoint such as checkpoints/step-000500"
            )
        if paths := list(folder_of(path).steps().values()):
            return paths
        if step_of(path) is not None or {MANIFEST, INDEX} & set(os.listdir(path)):
            return [path]
    raise Refusal(f"{path} holds no checkpoint; give the folder of a run that has saved one, or a checkpoint's folder")


def _step_if_whole(scratch: Path) -> int | None:
    """The manifest is written last, so a save that has a valid one is whole."""
    if not scratch.name.startswith(f"{_SCRATCH}step-"):
        return None
    try:
        (contents := Contents.of(scratch)).check_sizes()
    except CorruptCheckpoint:
        return None
    return contents.manifest.step


def _entries(folder: Path) -> list[Path]:
    """Unlike a glob, this raises if the folder cannot be read: "no checkpoints" would restart the run."""
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        if folder.is_symlink():
            raise
        return []
