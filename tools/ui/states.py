"""Reads a run's state from its folder and from Slurm. The server remembers nothing, so any server finds any run."""

import os
import re
import threading
import time
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from ...engine.checkpoint import holder
from ...engine.checkpoint.lock import LEASE_S
from ...engine.cluster.commands import QueuedJob, own_jobs
from ...engine.config.timetable import planned_steps
from ...engine.config.yaml_reader import read_yaml
from ...engine.storage.checkpoints import CHECKPOINTS, LINK, UNFINISHED, step_of
from ...engine.watch.metrics_file import MAX_ROW_BYTES, parse_row
from ...engine.watch.metrics_file import NAME as METRICS
from ...parallel_state.errors import Failure
from .folder import LAUNCH, LAUNCH_CONFIG, LOG, STOP, RunsFolder, Tail

ACTIVE = ("queued", "starting", "running", "stopping")
QUEUE_EVERY_S = 10  # The controller serves everyone.
QUEUE_WAIT_S = 2
MAX_CONFIG_BYTES = 2**20
_START = re.compile(r"^ithaca: .*: start\b.*", re.MULTILINE)  # The keeper and the page log this at each start.
_ERROR = re.compile(r"^error: (.*?)(?=^(?:ithaca|srun|slurmstepd): |\Z)", re.MULTILINE | re.DOTALL)


class States:
    def __init__(self, folder: RunsFolder) -> None:
        self.folder, self.slurm_error = folder, ""
        self._jobs: list[QueuedJob] = []
        self._asked_at, self._asking = -float("inf"), threading.Lock()

    def of(self, run: Path) -> "RunState":
        return RunState(self.folder, run, self._queue() if os.path.isdir(run / "slurm") else [])

    def refresh(self) -> None:
        """Asks Slurm now. If it does not answer, the last answer stands."""
        with self._asking:
            try:
                self._jobs, self.slurm_error = own_jobs(), ""
            except Failure as error:
                self.slurm_error = str(error)
            self._asked_at = time.monotonic()

    def _queue(self) -> list[QueuedJob]:
        """A slow controller must not hold up the page."""
        if time.monotonic() > self._asked_at + QUEUE_EVERY_S and not self._asking.locked():
            asking = threading.Thread(target=self.refresh, daemon=True)
            asking.start()
            asking.join(QUEUE_WAIT_S)
        return self._jobs


class RunState:
    """Describes a run at one moment. Its files' times say which of its starts was the last."""

    def __init__(self, folder: RunsFolder, path: Path, queue: list[QueuedJob]) -> None:
        self.folder, self.path, self._slurm = folder, path, path / "slurm"

        # The files are read in this order, so that a job that is found to have ended has written all the later ones.
        self._launch = self._read(LAUNCH)
        self.launch = holder.parse_record(self._launch.content)
        launched_is_alive = bool(self.launch) and _is_alive(self.launch, path)
        self._lock = self._read_lock()
        self.lock = holder.parse_record(self._lock.content)
        taken = bool(self._lock.changed_at) and not self.lock.get("released")
        alive = taken and _is_alive(self.lock, path / holder.FOLDER)
        self.held = time.time() < self._lock.changed_at + LEASE_S if alive is None else alive
        # This is the record of the run's living process on this machine: the one that the page started, or rank 0.
        self.process = self.launch if launched_is_alive else self.lock if alive else None
        metrics = self._read(METRICS, MAX_ROW_BYTES)
        self.last_row = next(filter(None, map(parse_row, reversed(metrics.content.splitlines()))), {})
        self.step: int = self.last_row.get("step", 0)

        # The config of the last or the planned start is only parsed, since loading it could read files elsewhere.
        written = filter(folder.changed_at, [path / "config.yaml", path / LAUNCH_CONFIG])
        self.config_path = next(written, None) or self._newest_in_slurm("config-*.yaml")
        self.config = _settings(folder.tail(self.config_path, MAX_CONFIG_BYTES).text)
        self.steps = planned_steps(self.config, self.step, self.last_row.get("tokens", 0))
        self.saves = self._count("checkpoint", "every") != 0

        scripts = filter(_is_script, folder.entries(self._slurm))
        self._begun_at = max([self._launch.changed_at, *map(folder.changed_at, scripts)])
        self.changed_at = max(metrics.changed_at, self._begun_at)
        in_slurm = re.search(r", Slurm job ([0-9]+)$", str(self.lock.get("name")))
        self.last_job = in_slurm[1] if in_slurm else None  # This Slurm job last held the lock.
        self.job = min(filter(self._is_mine, queue), key=lambda job: (job.waits, job.id != self.last_job), default=None)

    @property
    def state(self) -> str:
        if self.job and self.job.waits:
            return "queued"
        if not self.owner:
            return "failed" if self.error else "finished" if self._at_end(self.step) else "paused"
        leaving = not self.held and (self._at_end(self.step) if self.job else self._lock.changed_at > self._begun_at)
        if leaving or self._read(STOP).text == self.owner or (self.job and self.job.state == "COMPLETING"):
            return "stopping"
        return "running" if self.held else "starting"

    @cached_property
    def error(self) -> str:
        if self.owner:
            return ""
        noted, log = self._read(f"{holder.FOLDER}/{holder.ERROR}", 2**18), self.log
        last_sign = max(self._lock.changed_at, self._begun_at)
        if noted.content and noted.changed_at >= last_sign:
            return noted.text
        if log.changed_at >= last_sign and (logged := _ERROR.search(_START.split(log.text)[-1])):
            return logged[1].strip()
        if self._launch.changed_at == last_sign > 0 and self._read(STOP).text != _process_name(self.launch):
            return "The job ended before it began to train."
        if self._lock.changed_at < last_sign or not last_sign or self._at_end(self.saved_step):
            return ""
        if not self.lock.get("released"):
            return f"The job ({self.lock.get('name')}) is gone without a word: it was killed, or its node failed."
        # They may be linked to another disk, or lie in checkpoint.dir.
        seen = self.folder.contains(self.path / CHECKPOINTS) and not os.path.lexists(self.path / LINK)
        unsaved = seen and self.saves and self.step > self.saved_step and not self._at_end(self.step)
        return f"The job ended after step {self.step:,} without saving it. Its output says why." * unsaved

    @property
    def owner(self) -> str:
        """Names the job or the process that runs it now, or is about to."""
        if self.job:
            return f"Slurm job {self.job.id}"
        return _process_name(self.process or self.lock) if self.process or self.held else ""

    @property
    def on_slurm(self) -> bool:
        """Returns whether its last start was a batch job."""
        if self._lock.changed_at > self._begun_at:
            return bool(self.last_job) and os.path.isdir(self._slurm)
        return self._begun_at > self._launch.changed_at

    @cached_property
    def log_path(self) -> Path:
        if self.job:
            return self._slurm / f"{self.job.id}.log"
        if not self.on_slurm:
            return self.path / LOG
        if self._lock.changed_at > self._begun_at:
            return self._slurm / f"{self.last_job}.log"
        return self._newest_in_slurm("*.log")

    @cached_property
    def log(self) -> Tail:
        return self.folder.tail(self.log_path)

    @cached_property
    def checkpoints(self) -> dict[int, Path]:
        entries = set(self.folder.entries(self.path / CHECKPOINTS))
        saved = (entry for entry in entries if entry.with_name(UNFINISHED + entry.name) not in entries)
        return dict(sorted((step, entry) for entry in saved if (step := step_of(entry)) is not None))

    @property
    def saved_step(self) -> int:
        return max(self.checkpoints, default=0)

    def _is_mine(self, job: QueuedJob) -> bool:
        """A job belongs to this run if it was submitted for it, or is a user's script that keeps or requeued it."""
        if _is_script(script := Path(job.command)):
            return os.path.realpath(script.parent) == str(self._slurm)
        if holder.is_copied(self.lock, self.path / holder.FOLDER):  # The jobs that it knows are the original's.
            return False
        requeued = job.waits and job.id == self.last_job and not self._at_end(self.step)
        return requeued or os.path.isdir(self._slurm / f"{job.id}.words")

    def _newest_in_slurm(self, pattern: str) -> Path:
        paths = (path for path in self.folder.entries(self._slurm) if path.match(pattern))
        return max(paths, key=self.folder.changed_at, default=self._slurm / "none")

    def _at_end(self, step: int) -> bool:
        return self.steps is not None and step >= self.steps

    def _count(self, section: str, key: str) -> int | None:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            return int(self.config[section][key])

    def _read_lock(self) -> Tail:
        turns = [int(path.name) for path in self.folder.entries(self.path / holder.FOLDER) if path.name.isdecimal()]
        return self._read(f"{holder.FOLDER}/{max(turns)}") if turns else Tail()

    def _read(self, name: str, most_bytes: int = 2**16) -> Tail:
        return self.folder.tail(self.path / name, most_bytes)


def _is_alive(record: dict[str, Any], folder: Path) -> bool | None:
    """Returns None if the record's process cannot be seen from here."""
    with suppress(OSError):
        return holder.is_alive(record, folder)
    return False


def _is_script(path: Path) -> bool:
    return path.match("slurm/train-*.sbatch")


def _process_name(record: dict[str, Any]) -> str:
    return str(record.get("name", "a process that is starting"))


@lru_cache(maxsize=1024)
def _settings(text: str) -> dict[str, Any]:
    with suppress(Failure):
        if isinstance(settings := read_yaml(text, "config.yaml"), dict):
            return settings
    return {}
