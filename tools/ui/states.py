"""Reads a run's state from its folder and from Slurm. The server remembers nothing, so any server finds any run."""

import os
import re
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ...engine.checkpoint import holder
from ...engine.checkpoint.lock import LEASE_S
from ...engine.cluster import commands
from ...engine.cluster.commands import QueuedJob
from ...engine.config.stored import value_at
from ...engine.config.timetable import planned_steps
from ...engine.watch.metrics_file import MAX_ROW_BYTES, parse_row
from ...engine.watch.metrics_file import NAME as METRICS
from .background import Polled
from .checkpoints import Saved, saved_in
from .curves import as_number
from .folder import LAUNCH, LOG, STOP, RunsFolder, Tail, stages_in

ACTIVE = ("queued", "starting", "running", "stopping")
LEAVING_S = 5  # A job notes its error within this time of releasing its folder.
_START = re.compile(r"^ithaca: .*: start\b.*", re.MULTILINE)  # The keeper and the page log this at each start.
_ERROR = re.compile(r"^error: (.*?)(?=^(?:ithaca|srun|slurmstepd): |\Z)", re.MULTILINE | re.DOTALL)


class States:
    def __init__(self, folder: RunsFolder) -> None:
        self.folder, self.queue = folder, Polled(commands.own_jobs, [])

    def of(self, run: Path) -> "RunState":
        return RunState(self.folder, run, self.queue.latest() if self.folder.has_used_slurm(run) else [])

    def fresh(self, run: Path) -> "RunState":
        if self.folder.has_used_slurm(run):
            self.queue.refresh()
        return self.of(run)


class Progress:
    """Tells how far one folder has trained, and who holds it. A recipe has one for each stage."""

    def __init__(self, folder: RunsFolder, path: Path, name: str, config: dict[str, Any]) -> None:
        self.folder, self.path, self.name, self.config = folder, path, name, config
        # The lock is read first, so that a job that is found to have ended has written all the other files.
        turns = [int(each.name) for each in folder.entries(path / holder.FOLDER) if each.name.isdecimal()]
        lock = folder.tail(path / holder.FOLDER / str(max(turns))) if turns else Tail()
        self.lock, self.lock_at = holder.parse_record(lock.content), lock.changed_at
        taken = bool(self.lock_at) and not self.lock.get("released")
        self.is_alive = taken and _is_alive(self.lock, path / holder.FOLDER)
        self.held = time.time() < self.lock_at + LEASE_S if self.is_alive is None else self.is_alive
        metrics = folder.tail(path / METRICS, MAX_ROW_BYTES)
        self.last_row = next(filter(None, map(parse_row, reversed(metrics.content.splitlines()))), {})
        self.step: int = self.last_row.get("step", 0)
        self.trained_at = metrics.changed_at if self.step else 0.0
        self.steps = planned_steps(config, self.step, self.last_row.get("tokens", 0))
        self.saves = str(value_at(config, "checkpoint.every")) != "0"

    @cached_property
    def checkpoints(self) -> Saved | None:
        """They are None if they cannot be seen from here."""
        return saved_in(self.folder, self.path, self.held or self.lock_at)

    @property
    def saved_step(self) -> int:
        return max(self.checkpoints or (), default=0)

    def at_end(self, step: int) -> bool:
        return self.steps is not None and step >= self.steps

    @property
    def is_finished(self) -> bool:
        return self.at_end(self.step) or self.at_end(self.saved_step)


class RunState:
    """Describes a run or a recipe at one moment. Its files' times say which of its starts was the last."""

    def __init__(self, folder: RunsFolder, path: Path, queue: list[QueuedJob]) -> None:
        self.folder, self.path, self._slurm = folder, path, path / "slurm"
        self._launch = folder.tail(path / LAUNCH)
        self.launch = holder.parse_record(self._launch.content)
        self._launched_is_alive = bool(self.launch and _is_alive(self.launch, path))

        self.config_path, self.config = folder.config_of(path)
        named = stages_in(self.config)
        self.is_recipe = bool(named)
        self.stages = [Progress(folder, path / name, name, keys) for name, keys in (named or {"": self.config}).items()]
        # This stage has been started last.
        self.stage = stage = max(self.stages, key=lambda each: (each.held, max(each.lock_at, each.trained_at)))
        # This is the record of the run's living process on this machine: the one that the page started, or rank 0.
        self.process = self.launch if self._launched_is_alive else stage.lock if stage.is_alive else None

        scripts = filter(_is_script, folder.entries(self._slurm))
        self.begun_at = max([self._launch.changed_at, *map(folder.changed_at, scripts)])
        self._started_at = max(self.begun_at, as_number(stage.lock.get("since", 0)))
        self.changed_at = max(stage.trained_at, self.begun_at)
        in_slurm = re.search(r", Slurm job ([0-9]+)$", str(stage.lock.get("name")))
        self.last_job = in_slurm[1] if in_slurm else None  # This Slurm job last held the lock.
        mine = filter(self._is_mine, queue)
        self.jobs = sorted(mine, key=lambda job: (job.waits, job.id != self.last_job, int(job.id)))
        self.job = next(iter(self.jobs), None)

    @property
    def state(self) -> str:
        stage = self.stage
        if self.job and self.job.waits:
            return "queued"
        if not self.owner:
            if self.is_finished and not (self.error and self._error_is_of_training):
                return "finished"
            return "failed" if self.error else "paused" if stage.saved_step >= stage.step else "stopped"
        has_let_go = not stage.held and stage.lock_at > self.begun_at
        is_leaving = has_let_go and (self.is_finished or not (self.job or stage.is_finished))
        was_asked = self.folder.tail(self.path / STOP).text == self.owner
        if is_leaving or was_asked or (self.job and self.job.state == "COMPLETING"):
            return "stopping"
        return "running" if stage.held else "starting"

    @property
    def is_finished(self) -> bool:
        return self.stage.is_finished and self.stages[-1].is_finished

    @cached_property
    def error(self) -> str:
        if self.owner:
            return ""
        stage, log, last_sign = self.stage, self.log, max(self.stage.lock_at, self.begun_at)
        if self._noted.content and self._noted.changed_at >= last_sign:
            return self._noted.text
        if log.changed_at >= last_sign and (logged := _ERROR.search(_START.split(log.text)[-1])):
            return logged[1].strip()
        was_stopped = self.folder.tail(self.path / STOP).text == _process_name(self.launch)
        if self._launch.changed_at == last_sign > 0 and not was_stopped:
            return "The job ended before it began to train."
        if stage.lock_at < last_sign or not last_sign or stage.at_end(stage.saved_step):
            return ""
        if not stage.lock.get("released"):
            return f"The job ({stage.lock.get('name')}) is gone without a word: it was killed, or its node failed."
        unsaved = stage.checkpoints is not None and stage.saves and stage.step > stage.saved_step
        if unsaved and not stage.is_finished and self._started_at < stage.trained_at:
            return f"The job ended after step {stage.step:,} without saving it. Its output says why."
        return ""

    @property
    def owner(self) -> str:
        """Names the job or the process that runs it now, or is about to."""
        if self.job:
            return f"Slurm job {self.job.id}"
        return _process_name(self.process or self.stage.lock) if self.process or self.stage.held else ""

    @property
    def on_slurm(self) -> bool:
        """Returns whether its last start was a batch job."""
        if self.stage.lock_at > self.begun_at:
            return bool(self.last_job) and self.folder.has_used_slurm(self.path)
        return self.begun_at > self._launch.changed_at

    @cached_property
    def log_path(self) -> Path:
        if self.job:
            return self._slurm / f"{self.job.id}.log"
        if not self.on_slurm:
            return self.path / LOG
        if self.stage.lock_at > self.begun_at:
            return self._slurm / f"{self.last_job}.log"
        return self.folder.newest(self._slurm, "*.log")

    @cached_property
    def log(self) -> Tail:
        return self.folder.tail(self.log_path)

    @property
    def log_is_old(self) -> bool:
        """Tells whether the last start writes elsewhere, as to a terminal, or has yet to write."""
        if self._launched_is_alive or (self.job and not self.job.waits):
            return False
        # The page opens its log a moment before it notes the launch.
        started_at = self._started_at - LEAVING_S * (self._started_at == self._launch.changed_at)
        return bool(self.owner) or self.log.changed_at < started_at

    @cached_property
    def _noted(self) -> Tail:
        noted = (self.folder.tail(each.path / holder.FOLDER / holder.ERROR, 2**18) for each in self.stages)
        return max(noted, key=lambda tail: tail.changed_at)

    @property
    def _error_is_of_training(self) -> bool:
        """The error of a later start, which trained nothing, leaves a finished run as it was."""
        return self._started_at < self.stage.trained_at and self._noted.changed_at < self.stage.lock_at + LEAVING_S

    def _is_mine(self, job: QueuedJob) -> bool:
        """A job belongs to this run if it was submitted for it, or is a user's script that keeps or requeued it."""
        if _is_script(script := Path(job.command)):
            return os.path.realpath(script.parent) == str(self._slurm)
        if holder.is_copied(self.stage.lock, self.stage.path / holder.FOLDER):  # It knows the original's jobs.
            return False
        requeued = job.waits and job.id == self.last_job and not self.is_finished
        return requeued or os.path.isdir(self._slurm / f"{job.id}.words")


def _is_alive(record: dict[str, Any], folder: Path) -> bool | None:
    """Returns None if the record's process cannot be seen from here."""
    with suppress(OSError):
        return holder.is_alive(record, folder)
    return False


def _is_script(path: Path) -> bool:
    return path.match("slurm/train-*.sbatch")


def _process_name(record: dict[str, Any]) -> str:
    return str(record.get("name", "a process that is starting"))
