"""Manages the folder of a run's checkpoints, with no need to rename anything.

A marker lies beside a checkpoint while it is written or removed. A marked one counts only while it has a whole
manifest, which is written last and removed first. So a kill at any moment leaves the folder in order.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from ...parallel_state.errors import Failure, Refusal
from ..config.start_checks import check_checkpoint_dir_is_apart
from ..storage.bucket_path import BucketPath
from ..storage.checkpoints import (
    CHECKPOINTS,
    HAS_SAVED,
    MANIFEST,
    UNFINISHED,
    checkpoints_of,
    entries_of,
    has_whole_manifest,
    newest_first,
    rollback_marker,
    saved_among,
    step_name,
    step_of,
)
from ..storage.locations import Location, file_sizes, is_present, locate, names_in, remove_files
from .files import copy_file, explained, flush, free_name, rename, write_whole
from .manifest import INDEX, INDEX_OF_LINES
from .pins import clear_lapsed, pins_of

if TYPE_CHECKING:
    from ..job.team import Team

MILESTONE = "milestone"  # A checkpoint that has an empty file of this name is kept for good.
_SCRATCH = re.compile(r"\.scratch-(old-)?(step-[0-9]{6,19})[-.0-9]*")  # A killed job of format 1 may have left these.


class CheckpointFolder:
    def __init__(self, path: Location, check_lock: Callable[[], None] = lambda: None) -> None:
        self.path, self._check_lock = path, check_lock
        self.aside = path / "set-aside"
        self._has_saved = path / HAS_SAVED

    def steps(self) -> dict[int, Location]:
        """Returns the checkpoints, oldest first."""
        return saved_among(entries_of(self.path))

    def whole_steps(self, first: int = 0, last: float = math.inf) -> Iterator[int]:
        """Yields those from `first` to `last`, newest first. In a bucket each costs a request, so take few.

        It leaves out folders without a manifest, such as a woken job's last rank makes by uploading its shard.
        """
        wanted = [(step, path) for step, path in self.steps().items() if first <= step <= last]
        return (step for step, path in reversed(wanted) if is_present(path / MANIFEST))

    def set_aside_entries(self) -> list[Location]:
        return entries_of(self.aside)

    def ever_had_one(self) -> bool:
        return bool({self._has_saved, self.aside} & set(entries_of(self.path)))

    def begin(self, step: int, is_milestone: bool) -> None:
        """Makes the folder of a save."""
        self._check_lock()
        if (newest := next(self.whole_steps(step), None)) is not None:
            raise Failure(f"{self.path} already holds step {newest}, so step {step} cannot be saved in it")
        self.mark(_marker_of(path := self.path / step_name(step)))
        path.mkdir(exist_ok=True)
        if is_milestone:
            self.mark(path / MILESTONE)

    def finish(self, path: Location) -> None:
        """Call it once the manifest is written."""
        flush(path)
        if is_present(self._has_saved):
            flush(self.path)
        else:
            self.mark(self._has_saved)
        _marker_of(path).unlink(missing_ok=True)

    def clear_unfinished(self, others_may_write: bool = False) -> None:
        """Removes what killed saves and removals have left, and never a whole checkpoint.

        A killed job's last ranks may still be writing. Their markers then stay, so that what they add does not count.
        """
        for entry in entries_of(self.path):
            with suppress(OSError):  # What stays is harmless, and goes next time.
                if scratch := _SCRATCH.fullmatch(entry.name):
                    self._clear_scratch(entry, None if scratch[1] else self.path / scratch[2])
                elif (path := _marked_by(entry)) and has_whole_manifest(path):
                    self.finish(path)
                elif path:
                    self._clear(path)
                    if not others_may_write:
                        self._unmark(path)

    def last_sound(self, sound_step: int) -> int | None:
        """Returns the step of the newest checkpoint up to the last step that is known to be sound."""
        return next(self.whole_steps(0, sound_step), None)

    def prune(self, keep: int, sound_step: int | None = None) -> None:
        """Spares the last sound checkpoint. If none is known to be sound, the oldest is the likeliest, and stays."""
        if not (kept := [*islice(self.whole_steps(), keep)]):
            return
        spared = None
        if sound_step is not None and sound_step < kept[-1] and (spared := self.last_sound(sound_step)) is None:
            spared = min(self.whole_steps(), default=None)
        for step, path in self.steps().items():
            if step >= kept[-1] or path.is_symlink() or is_present(path / MILESTONE):
                continue
            clear_lapsed(path)
            if step != spared and not pins_of(path):
                self._remove(path, unless_pinned=True)

    def set_aside(self, path: Location, reason: str, team: "Team") -> Location:
        """Moves a checkpoint. Where that takes a copy, the ranks divide it. All of them call it together."""
        target = self.aside / team.lead(lambda: free_name(self.aside / f"{reason}-{path.name}").name)
        team.lead(lambda: self.aside.mkdir(exist_ok=True))
        if team.lead(lambda: rename(path, target)):
            team.lead(lambda: (flush(self.aside), flush(self.path)))
            return target

        def copy(names: list[str]) -> None:
            for name in names:
                copy_file(path / name, target / name, team.tick)
                team.tick()

        def deal() -> list[list[str]]:
            names = sorted(file_sizes(path).keys() - {MANIFEST})
            return [names[rank :: team.size] for rank in range(team.size)]

        own = team.scatter(deal)
        team.each(lambda: copy(own))
        team.lead(lambda: copy([MANIFEST] * is_present(path / MANIFEST)))
        team.lead(lambda: self._remove(path))
        return target

    def rollback_marker(self, step: int) -> Location:
        return self.path / rollback_marker(step)

    def rollback_target(self, name: str) -> tuple[int, bool]:
        """Returns the step that `checkpoint.rollback_to` names, and whether that rollback is still to be done."""
        key, named = f"checkpoint.rollback_to={name}", locate(name)
        match, has_folder = re.fullmatch(r"(?:step-)?([0-9]{1,19})", named.name), str(named) != named.name
        if not match or (has_folder and named.parent.resolve() != self.path.resolve()):
            raise Refusal(f"{key} is not a checkpoint of {self.path}; give a name such as step-000500")
        if is_present(self.rollback_marker(step := int(match[1]))):
            return step, False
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
        return step, True

    def to_resume(self, rollback_to: str | None) -> Location | None:
        """Returns the checkpoint of a pending rollback, or else this folder if it has any checkpoint."""
        step, is_pending = self.rollback_target(rollback_to) if rollback_to else (0, False)
        return self.path / step_name(step) if is_pending else self.path if self.steps() else None

    def roll_back(self, step: int, team: "Team") -> int:
        """Returns how many it set aside. The marker comes last: after a kill, the next start does the rest."""
        later = team.lead(lambda: [each for each in reversed(self.steps()) if each > step])
        for each in later:
            self.set_aside(self.path / step_name(each), "rolled-back", team)
        team.lead(lambda: self.mark(self.rollback_marker(step)))
        return len(later)

    @staticmethod
    def mark(path: Location) -> None:
        if not is_present(path):  # Some mounted buckets cannot replace a file.
            write_whole(path, b"")
        flush(path.parent)

    def _remove(self, path: Location, unless_pinned: bool = False) -> None:
        manifest = None
        with suppress(FileNotFoundError):
            manifest = (path / MANIFEST).read_bytes() if unless_pinned else None
        self._check_lock()
        self.mark(_marker_of(path))
        (path / MANIFEST).unlink(missing_ok=True)
        flush(path)
        if manifest and pins_of(path):  # A reader has pinned it since the check.
            write_whole(path / MANIFEST, manifest)
            return self.finish(path)
        self._clear(path)
        self._unmark(path)

    def _clear(self, path: Location) -> None:
        """It lists before it checks. So a job that stalls here and loses the lock spares its successor's shards."""
        names = names_in(path)
        self._check_lock()
        if not has_whole_manifest(path):
            remove_files(path, names)
            if isinstance(path, BucketPath):
                path.abort_uploads()

    def _unmark(self, path: Location) -> None:
        flush(self.path)
        if path not in entries_of(self.path):  # Some servers go on listing an empty folder for a while.
            _marker_of(path).unlink(missing_ok=True)

    def _clear_scratch(self, scratch: Location, meant: Location | None) -> None:
        if not (meant and has_whole_manifest(scratch)):
            remove_files(scratch, names_in(scratch))
        elif not is_present(meant):
            rename(scratch, meant)


def check_checkpoint_dir(checkpoint_dir: Location, run_dir: Location) -> None:
    check_checkpoint_dir_is_apart(checkpoint_dir, run_dir)
    if is_present(checkpoint_dir / CHECKPOINTS):
        raise Refusal(
            f"checkpoint.dir={checkpoint_dir} looks like a whole run. To go on from its checkpoints, give "
            f"checkpoint.dir={checkpoint_dir / CHECKPOINTS}; for a new run, choose an empty folder."
        )


def folder_of(path: str | Location) -> CheckpointFolder:
    """`path` is a run's folder, or the folder of its checkpoints."""
    return CheckpointFolder(checkpoints_of(locate(path)))


def has_saved(run: str) -> bool:
    return bool(newest_first(locate(run)))


def find_checkpoints(path: str | Location) -> list[Location]:
    """Returns `path` alone if it is a checkpoint, or its checkpoints, oldest first, if it is a run."""
    path = locate(path)
    with explained(f"{path} cannot be read", "Check its permissions and its storage"):
        if not path.is_dir():
            raise Refusal(
                f"{path} is not a folder; give a run's folder, or a checkpoint such as checkpoints/step-000500"
            )
        if step_of(path) is not None and is_present(_marker_of(path)) and not has_whole_manifest(path):
            raise Refusal(f"{path} is being written or removed, or a killed job left it so; name another, or its run")
        if paths := list(folder_of(path).steps().values()):
            return paths
        if step_of(path) is not None or any(is_present(path / name) for name in (MANIFEST, INDEX, INDEX_OF_LINES)):
            return [path]
    raise Refusal(f"{path} holds no checkpoint; give the folder of a run that has saved one, or a checkpoint's folder")


def _marker_of(checkpoint: Location) -> Location:
    return checkpoint.with_name(UNFINISHED + checkpoint.name)


def _marked_by(entry: Location) -> Location | None:
    name = entry.name.removeprefix(UNFINISHED)
    return entry.with_name(name) if name != entry.name and name.startswith("step-") else None
