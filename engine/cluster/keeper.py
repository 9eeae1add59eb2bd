"""The keeper is the batch script's process. It runs srun, and requeues the job if the run should go on.

It stands outside the ranks and their container, so it has Slurm's commands and outlives any rank.
"""

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.textfiles import replace_file
from ..checkpoint.folder import folder_of
from ..config.recipe import Recipe
from ..job.report import say
from ..job.status import FOLDER_VARIABLE, Status, read_statuses
from ..training.recipe_folder import stage_under_way
from . import commands
from .commands import JobRecord
from .policy import Decision, Ending, History, decide
from .scoring_jobs import ScoringJobs

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
RETRY_WAITS_S = (2, 10, 30, 60, 120)  # A busy controller drops requests.
_FINISHED = JobRecord("RUNNING", "", may_requeue=False, partition="", nodes=1)
T = TypeVar("T")


class Keeper:
    def __init__(
        self,
        job: str,
        run_dir: str,
        max_restarts: int,
        saves: bool,
        recipe: Recipe | None = None,
        scoring: ScoringJobs | None = None,
    ) -> None:
        self._recipe, self._scoring = recipe, scoring or ScoringJobs(Path(run_dir), {})
        self._job, self._run_dir, self._max_restarts, self._saves = job, run_dir, max_restarts, saves
        folder = Path(run_dir, "slurm").absolute()
        self._status_folder, self._history_file = folder / f"{job}.words", folder / f"{job}.json"
        self._signalled = False

    def run(self, command: list[str]) -> int:
        """Runs `command`, requeues the job if the run should go on, and returns the job's exit code."""
        for number in SIGNALS:  # A requeue sends SIGTERM, with work still to do.
            signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        start = int(os.environ.get("SLURM_RESTART_COUNT") or 0) + 1
        history, before = self._read_history() if start > 1 else History(), self._newest_checkpoints()
        self._say(f"start {start} on {os.environ.get('SLURM_JOB_NODELIST')}")
        with self._scoring.watching(self._say):
            exit_code = self._wait(self._start(command))
        statuses = read_statuses(self._status_folder)
        # A finished run must not fail, and take its chained jobs with it, because the controller is away.
        finished = Status.FINISHED in statuses and not exit_code
        record = _FINISHED if finished else _with_retries(JobRecord.of, self._job)
        saved = any(now not in (old, None) for old, now in zip(before, self._newest_checkpoints(), strict=True))
        ending = Ending(exit_code, statuses, saved, record.out_of_time, record.nodes)
        shutil.rmtree(self._status_folder, ignore_errors=True)
        # Only a recipe's last stage can do without checkpoints. Until that has begun, a requeue loses nothing.
        recipe = self._recipe
        saves = self._saves or bool(recipe and (saved or stage_under_way(recipe) != recipe.chosen[-1]))
        decision = decide(ending, history, self._max_restarts, saves)
        self._act(decision, record, History(has_saved=True) if saved else history)
        if not decision.requeue and record.goes_on:  # The next start looks for itself, and scancel means no more jobs.
            self._scoring.look(self._say)
        return decision.exit_code

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        try:
            shutil.rmtree(self._status_folder, ignore_errors=True)
            self._status_folder.mkdir(0o700, parents=True)  # The files in it decide on a requeue.
            return subprocess.Popen(command, env=os.environ | {FOLDER_VARIABLE: str(self._status_folder)})
        except OSError as error:
            raise Refusal(f"cannot start the ranks: {error}. Check run.dir, and the command after `--`.") from None

    def _wait(self, srun: subprocess.Popen[bytes]) -> int:
        while srun.poll() is None:
            time.sleep(0.1)
            if self._signalled:
                self._signalled = False
                srun.send_signal(signal.SIGUSR1)  # SIGTERM would make srun kill the ranks, not pass it on.
                with suppress(Failure):
                    if JobRecord.of(self._job).out_of_time:  # SIGKILL is near, so the requeue cannot wait for srun.
                        return 1
        return srun.returncode

    def _act(self, decision: Decision, record: JobRecord, history: History) -> None:
        if not decision.requeue:
            self._write_history(History())  # A requeue by hand starts afresh.
            self._say(decision.reason + "; not requeued" * bool(decision.exit_code))
        elif not record.may_requeue:
            self._say("the run is not finished; an interactive job, or one with --no-requeue, is not requeued")
        elif not record.goes_on:
            self._write_history(history)
            self._say("the job was cancelled, or Slurm has requeued it itself")
        else:
            self._write_history(decision.requeue)
            excluded = self._to_exclude(decision.exclude, record)
            self._say(f"{decision.reason}; requeuing" + f" without {', '.join(sorted(excluded))}" * bool(excluded))
            _with_retries(self._requeue)
            if excluded:  # The job stays pending at least until this process has ended.
                commands.exclude(self._job, excluded)

    def _requeue(self) -> None:
        if JobRecord.of(self._job).goes_on:  # Each try asks anew, since a scancel may have come.
            commands.requeue(self._job)

    def _to_exclude(self, unfit: frozenset[str], record: JobRecord) -> set[str]:
        if not unfit:
            return set()
        excluded = _with_retries(commands.excluded_nodes, self._job) | unfit
        if len(_with_retries(commands.partition_nodes, record.partition).keys() - excluded) >= record.nodes:
            return excluded
        self._say(f"{', '.join(sorted(unfit))} stays in: without it, partition {record.partition} has too few nodes")
        return set()

    def _newest_checkpoints(self) -> list[int | None]:
        runs = [config.run.dir for config in self._recipe.stages.values()] if self._recipe else [self._run_dir]
        return list(map(_newest_checkpoint, runs))

    def _read_history(self) -> History:
        with suppress(OSError, ValueError, TypeError):
            return History(**json.loads(self._history_file.read_bytes()))
        return History()

    def _write_history(self, history: History) -> None:
        try:
            if history == History():
                return self._history_file.unlink(missing_ok=True)
            replace_file(self._history_file, json.dumps(asdict(history)))
        except OSError as error:  # Without the count, the restarts would have no bound.
            advice = "The job ends; make room, and submit again."
            raise Failure(f"cannot write {self._history_file}: {error.strerror}. {advice}") from None

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def _say(self, text: str) -> None:
        say(f"ithaca: job {self._job}, {time.strftime('%Y-%m-%d %H:%M:%S')}: {text}")


def _newest_checkpoint(run_dir: str) -> int | None:
    with suppress(OSError, Failure):
        return max(folder_of(run_dir).steps(), default=None)


def _with_retries(ask: Callable[..., T], *arguments: str) -> T:
    for wait_s in RETRY_WAITS_S:
        with suppress(Failure):
            return ask(*arguments)
        time.sleep(wait_s)
    return ask(*arguments)
