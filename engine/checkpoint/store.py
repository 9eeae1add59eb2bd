"""Decides which checkpoint a job resumes and when it saves, and saves while training goes on."""

import shlex
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Self, cast

import torch.distributed as dist

from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.pieces import Piece
from ..config.run import CheckpointConfig
from ..config.stored import is_a_stage
from ..job.team import Team
from ..storage.checkpoints import CHECKPOINTS, CONFIG, HAS_SAVED, step_name
from ..storage.locations import Location, is_present, locate
from .claim import Claim
from .division import divide
from .files import CorruptCheckpoint, explained
from .folder import MILESTONE, CheckpointFolder
from .index import Index
from .reader import Checkpoint, newest_good, open_together, verified
from .staging import HostCopy, holdings_of
from .writer import Record, Snapshot, write_checkpoint

_CRASH_GRACE_S = 5  # A crashing job waits this long for its last save.
_TICK_S = 0.25


class CheckpointStore:
    """Holds the run's folder until it is closed. All ranks call each method together, unless it says otherwise."""

    def __init__(
        self,
        settings: CheckpointConfig,
        run_dir: Path,
        note: Callable[[str], None],
        timeout: timedelta,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._run_dir = settings, run_dir
        elsewhere = locate(settings.dir) if settings.dir else None
        self._team = Team(cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout)), tick)
        self._has_written = threading.Event()
        self._note = note if self._team.rank == 0 else lambda _: None
        self._copy: HostCopy | None = None
        self._index: Index | None = None
        self._saving: threading.Thread | None = None
        self._error: BaseException | None = None
        self._last_step: int | None = None
        self._last_time = time.monotonic()
        self._claim = Claim(run_dir, elsewhere, bool(settings.every), self._team)
        self._folder = CheckpointFolder(elsewhere or run_dir / CHECKPOINTS, self._claim.check)
        try:
            if not settings.every and (settings.milestone_every or settings.milestones):
                self._note("checkpoint.every=0 turns all saving off, by the clock and for milestones too")
            with explained(f"{self._folder.path} cannot be used", "Choose a place that can be written", Refusal):
                self._team.lead(lambda: self._folder.clear_unfinished(others_may_write=True))
            self._rollback = self._find_rollback()
        except BaseException:
            self._release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.wait()
            elif self._saving:  # The last save holds an earlier, sound step, but a crash must not hang on it.
                self._saving.join(None if issubclass(kind, Failure) else _CRASH_GRACE_S)
        finally:
            self._release()

    def resume_point(self) -> Checkpoint | None:
        """Returns the rollback's checkpoint or the newest good one, if there ever was one. Sets corrupt ones aside."""
        self.wait()
        with explained(f"{self._folder.path} cannot be read or changed", "Check its permissions and its disk"):
            checkpoint = self._rollback or self._newest_good()
        self._last_step, self._last_time = checkpoint.step if checkpoint else None, time.monotonic()
        return checkpoint

    def roll_back(self) -> None:
        """Sets aside the checkpoints after a rollback's target. Call it once the job is sure to train."""
        if not (checkpoint := self._rollback):
            return
        self._team.each(lambda: None)  # This is a barrier: a slower rank may still read what will move, or refuse.
        what = f"checkpoint.rollback_to={self._settings.rollback_to} failed"
        with explained(what, "Check the folder, then start again to finish it"):
            moved = self._folder.roll_back(checkpoint.step, self._team)
        self._rollback, name = None, step_name(checkpoint.step)
        self._note(f"Rolled back to {name}; later checkpoints moved to {self._folder.aside}: {moved}")

    def open(self, path: str | Location) -> Checkpoint:
        """Works as `open_checkpoint` does, but divides the checking among the ranks."""
        self.wait()
        return open_together(path, self._team, self._note)

    def due(self, step: int) -> bool:
        """Tells whether the step count or a milestone asks for a save. A rank may call it alone."""
        return self._settings.every > 0 and (step % self._settings.every == 0 or self._settings.is_milestone(step))

    def overdue(self, share: float = 1) -> bool:
        """Tells whether this share of `every_minutes` has passed, by this rank's clock. A rank may call it alone."""
        minutes, passed_s = self._settings.every_minutes or 0, time.monotonic() - self._last_time
        return self._settings.every > 0 and bool(minutes) and passed_s >= 60 * minutes * share

    def divide(self, pieces: dict[str, Piece]) -> None:
        """Settles which rank writes what. Every save must bring these same boxes; the first does this if need be."""
        if self._settings.every and not self._copy:
            share = divide(holdings := self._team.each(lambda: holdings_of(pieces)), self._team)
            self._copy, self._index = HostCopy(holdings, share.parts), share.index

    def look_ahead(self, step: int) -> None:
        """If the first save is likely to follow `step`, this gets its memory meanwhile. A rank may call it alone."""
        if self._copy and (self.due(step) or self.overdue(share=0.9)):
            self._copy.prepare()

    def save(
        self,
        step: int,
        pieces: dict[str, Piece],
        record: Record,
        sound_step: int | None = None,
        on_published: Callable[[bool], None] = lambda has_sound_one: None,
    ) -> Location | None:
        """Returns once `pieces` may change again: with the future path, or None if saving is off or the step is saved.

        The newest checkpoint up to `sound_step` is not pruned. Rank 0 tells `on_published` whether there is one.
        """
        if not self._settings.every or step == self._last_step:
            return None
        self.wait()
        self.divide(pieces)
        assert self._copy
        snapshot = Snapshot(step, self._copy.take(pieces), self._index, record)
        newest_is_good = self._last_step is not None
        write = partial(self._write, snapshot, sound_step, newest_is_good, on_published)
        self._saving = threading.Thread(target=write, name="checkpoint-writer", daemon=True)
        self._saving.start()
        if not self._settings.background:
            self.wait()
        self._last_step, self._last_time = step, time.monotonic()
        return self._folder.path / step_name(step)

    def make_room(self, sound_step: int) -> None:
        """Prunes after a resume, so that a lower `keep` frees a full disk. A rank may call it alone."""
        if self._team.rank == 0 and self._settings.every and self._last_step is not None:
            self._note_in_run_dir()
            self._prune(sound_step)

    def way_back(self, sound_step: int) -> str:
        """Returns advice that names the last sound checkpoint, and how to go back to it."""
        self.wait()
        if (step := self._team.lead(lambda: self._folder.last_sound(sound_step))) is None:
            return "No checkpoint is known to be sound. To start afresh, add your remedy and choose another run.dir."
        path, marker = self._folder.path / step_name(step), self._folder.rollback_marker(step)
        first = f"delete {marker} and " * self._team.lead(marker.exists)
        folder, stage, remedy = self._run_dir, "", "your remedy"
        if is_a_stage(folder):
            stage = f"stages.{folder.name}."
            folder, remedy = folder.parent, f"your remedy, as {stage}KEY=...,"
        command = ["ithaca", "train", str(folder / CONFIG), f"{stage}checkpoint.rollback_to={path.name}"]
        return f"The last sound checkpoint is {path}. To go back, {first}add {remedy} to: {shlex.join(command)}"

    def poll(self) -> None:
        """Raises the error of a save that has failed, or of a lost lock. A rank may call it alone."""
        self._claim.poll()
        if self._saving and not self._saving.is_alive():
            self.wait()

    def wait(self) -> None:
        """Returns when the last save is whole and on disk."""
        while self._saving and self._saving.is_alive():
            self._saving.join(_TICK_S)
            if self._has_written.is_set():  # Outside this wait, a writer's progress would hide a stall of training.
                self._has_written.clear()
                self._team.tick()
        error, self._saving, self._error = self._error, None, None
        if error:
            self._last_step = None
            raise error

    def _find_rollback(self) -> Checkpoint | None:
        if (name := self._settings.rollback_to) is None:
            return None
        key = f"checkpoint.rollback_to={name}"
        with explained(f"{key} failed", "Check the folder, then start again"):
            step, is_pending = self._team.lead(lambda: self._folder.rollback_target(name))
            if not is_pending:
                marker = self._folder.rollback_marker(step)
                self._note(f"{key} was done before, and is not repeated; to roll back again, delete {marker}")
                return None
            try:
                return verified(self._folder.path / step_name(step), self._team)
            except CorruptCheckpoint as error:
                raise Refusal(f"{key}: {error}; choose another checkpoint") from None

    def _newest_good(self) -> Checkpoint | None:
        if not (steps := self._team.lead(lambda: [*self._folder.steps()])):
            if self._team.lead(self._folder.ever_had_one):
                raise Refusal(
                    f"{self._folder.path} has had checkpoints, and none is left; put one back, or, to start afresh, "
                    "remove that folder or choose another place"
                )
            return None
        # With no good one nothing moves, so each later start stops in the same way, and a repair takes effect.
        checkpoint, corrupt = newest_good([self._folder.path / step_name(step) for step in steps], self._team)
        moved = [self._folder.set_aside(path, "damaged", self._team) for path in corrupt]
        for error, target in zip(corrupt.values(), moved, strict=True):
            self._note(f"Corrupt checkpoint: {error}. It is set aside as {target}; resuming {checkpoint.path.name}")
        return checkpoint

    def _write(
        self, snapshot: Snapshot, sound_step: int | None, newest_is_good: bool, on_published: Callable[[bool], None]
    ) -> None:
        path, team = self._folder.path / step_name(snapshot.step), replace(self._team, tick=self._has_written.set)
        what = f"step {snapshot.step} could not be saved in {self._folder.path}"
        way_out = "Earlier checkpoints are unharmed; free some space, lower checkpoint.keep or mend the storage"
        try:
            if newest_is_good:
                team.lead(lambda: self._prune(sound_step))
            with explained(what, f"{way_out}, then resume"):
                try:
                    team.lead(lambda: self._folder.begin(snapshot.step, self._settings.is_milestone(snapshot.step)))
                    write_checkpoint(path, snapshot, team, self._claim.check)
                except (Failure, OSError):  # Every rank has the same error, and has stopped writing.
                    team.lead(self._clear_failed_save)
                    raise
            with explained(f"{path} is whole, but its folder has failed since", "Mend the storage, then resume"):
                team.lead(lambda: self._finish(path, sound_step, on_published))
            team.lead(lambda: self._prune(sound_step, has_just_saved=True))
        except BaseException as error:
            self._error = error

    def _clear_failed_save(self) -> None:
        with suppress(Failure, OSError):
            self._folder.clear_unfinished()

    def _finish(self, path: Location, sound_step: int | None, on_published: Callable[[bool], None]) -> None:
        self._folder.finish(path)
        self._note_in_run_dir()
        on_published(self._folder.last_sound(sound_step or 0) is not None)

    def _note_in_run_dir(self) -> None:
        """A `checkpoint.dir` that is unmounted or purged then cannot pass for that of a new run."""
        with suppress(OSError):
            if self._settings.dir:
                self._folder.mark(self._run_dir / HAS_SAVED)

    def _prune(self, sound_step: int | None, has_just_saved: bool = False) -> None:
        try:
            self._claim.check()
            for step, path in self._folder.steps().items():
                if self._settings.is_milestone(step) and not is_present(path / MILESTONE):
                    self._folder.mark(path / MILESTONE)  # It became one after its save.
            self._folder.prune(self._settings.keep, sound_step)
            if has_just_saved:
                self._folder.clear_unfinished()
        except OSError as error:  # This is no reason to end a run.
            self._note(f"An old checkpoint could not be removed: {error}")

    def _release(self) -> None:
        self._claim.release()
        if self._copy and not (self._saving and self._saving.is_alive()):
            self._copy.free()
