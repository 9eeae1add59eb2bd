"""Launches, stops and resumes runs, by the same commands that a user would type."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import psutil

from ...engine.checkpoint import holder
from ...engine.cluster import commands
from ...engine.config.data import FILES
from ...engine.config.environment import store_environment
from ...engine.data.files import STDLIB, find_files
from ...engine.plan import report
from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.textfiles import replace_file
from ..launch import MAX_NPROC, checked_world_size
from .folder import DIRECTORY, LAUNCH, LAUNCH_CONFIG, LOG, RESUME, STOP, RunsFolder
from .form import PlanForm, new_run
from .job import Job, in_stage
from .planning import Planner, StagePlan
from .resuming import Resumption
from .states import ACTIVE, States
from .wording import Invalid, blaming

Where = Literal["local", "slurm"]
ITHACA = [sys.executable, "-P", "-m", "ithaca.tools"]


class Control:
    def __init__(self, folder: RunsFolder, states: States, planner: Planner) -> None:
        self._folder, self._states, self._planner = folder, states, planner
        self._busy: dict[Path, object] = {}

    def launch(self, choices: PlanForm, digest: str, where: Where) -> dict[str, Any]:
        """`digest` is that of the plan that the page shows."""
        proposal = self._planner.propose(choices)
        if proposal.digest != digest:
            raise Invalid("digest", "The config changed after it was planned. Check the new plan, and launch again.")
        for name, stage in proposal.stages.items():
            with in_stage(name):
                _check_can_train(stage)
        ranks = {config.slurm.ranks for config in proposal.job.stages.values()}
        if where == "local" and len(ranks) > 1:
            raise Invalid("ranks", "On this machine all stages take the same ranks. Give their number here.")
        run = new_run(self._folder, choices.run_name)
        if os.path.lexists(run) or any(other in run.parents for other in self._folder.runs().values()):
            raise Invalid("name", "This name is taken, or lies inside a run. Choose another, or resume it under Runs.")
        if where == "local":
            _check_local(proposal.job, max(ranks))
        with self._alone(run):
            run.mkdir(parents=True)
            try:
                self._start(run, proposal.job, where, max(ranks), Path.cwd())
            except (Failure, OSError) as error:
                if isinstance(error, Refusal) or not (run / "slurm").exists():
                    shutil.rmtree(run)  # Nothing has started, so the name is free again.
                raise
        return {"name": str(run.relative_to(self._folder.root))}

    def resumption(self, name: str, overrides: str = "") -> dict[str, Any]:
        """Says what `resume` would do."""
        return Resumption(self._states.of(self._own(name)), overrides).summary()

    def resume(self, name: str, where: Where, ranks: str | int = 1, overrides: str = "") -> dict[str, Any]:
        """`ranks` is for a local start. Slurm gets the nodes that the config names."""
        with self._alone(path := self._own(name)):
            self._folder.check_writable(path)
            if (run := self._states.fresh(path)).state in ACTIVE:
                raise Refusal(f"The run is {run.state} ({run.owner}). Stop it first.")
            resumption, count = Resumption(run, overrides), int(ranks) if re.fullmatch(r"[0-9]{1,9}", f"{ranks}") else 0
            if where == "local":
                _check_local(resumption.to_train, count)
            with resumption.repeating_its_rollback():
                self._start(path, resumption.job, where, count, resumption.directory)
            _write(path / RESUME, json.dumps({"where": where, "ranks": str(ranks), "overrides": overrides}))
        return {}

    def stop(self, name: str) -> dict[str, Any]:
        with self._alone(path := self._own(name)):
            self._folder.check_writable((path / STOP).parent)
            run = self._states.fresh(path)
            for job in reversed(run.jobs):  # A recipe's later jobs go first, so that none of them starts.
                if run.stage.held and job.id == run.last_job and not job.waits:
                    commands.save_and_end(job.id)
                else:  # It has nothing to save.
                    commands.cancel(job.id)
            if run.jobs:
                self._states.queue.refresh()
            elif run.process:
                _terminate(run.process)
            elif run.owner:
                raise Refusal(f"The run is {run.owner}, out of this server's reach. Send it SIGTERM there: it saves.")
            else:
                raise Refusal(f"The run is {run.state} already.")
            _write(path / STOP, run.owner)
        return {}

    def _own(self, name: str) -> Path:
        if recipe := self._folder.recipe_of(path := self._folder.run(name)):
            raise Refusal(f"This is a stage. Stop or resume its recipe, {recipe.relative_to(self._folder.root)}.")
        return path

    def _start(self, run: Path, job: Job, where: Where, ranks: int, cwd: Path) -> None:
        stages = {name: store_environment(config, str(run)) for name, config in job.stages.items()}
        _write(run / LAUNCH_CONFIG, replace(job, stages=stages).yaml())
        _write(run / DIRECTORY, str(cwd))
        if where == "slurm":
            _submit(run, cwd)
            self._states.queue.refresh()
        else:
            _train(run, cwd, ranks)

    @contextmanager
    def _alone(self, run: Path) -> Iterator[None]:
        """A second click must not start a second job."""
        if self._busy.setdefault(run, mine := object()) is not mine:
            raise Refusal("The run is being started or stopped already.")
        try:
            yield
        finally:
            del self._busy[run]


def _check_can_train(stage: StagePlan) -> None:
    if not (stage.plan and stage.plan.fits):
        raise Refusal(f"{report.verdict(stage.plan) if stage.plan else stage.error} Pick another layout.")
    if not stage.config.data.train:
        raise Invalid("data", "A run needs data: give Megatron prefixes, or raw files.")
    with blaming("data"):
        for path in {entry.path for entry in stage.config.data.train if entry.type == FILES} - {STDLIB}:
            find_files(path)


def _check_local(job: Job, ranks: int) -> None:
    if not 1 <= ranks <= MAX_NPROC:
        raise Invalid("ranks", f"This machine takes a whole number of ranks from 1 to {MAX_NPROC}. More need Slurm.")
    for name, config in job.stages.items():
        with in_stage(name):
            checked_world_size(config, ranks)


def _train(run: Path, cwd: Path, ranks: int) -> None:
    """Starts the job in a session of its own and with no pipe to the server, so that it outlives the server."""
    with (run / LOG).open("a") as log:
        print(f"ithaca: {time.strftime('%Y-%m-%d %H:%M:%S')}: start on {socket.gethostname()}", file=log, flush=True)
        command = [*ITHACA, "train", str(run / LAUNCH_CONFIG), f"--nproc={ranks}"]
        process = subprocess.Popen(
            command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    record = {"name": f"process {process.pid} on {socket.gethostname()}", "ranks": ranks}
    _write(run / LAUNCH, json.dumps(record | holder.identity(process.pid, run)))
    threading.Thread(target=process.wait, daemon=True).start()


def _submit(run: Path, cwd: Path) -> None:
    command = [*ITHACA, "submit", str(run / LAUNCH_CONFIG)]
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        kind = Refusal if done.returncode == Refusal.exit_code else Failure
        raise kind(f"\n{done.stderr}".split("\nerror: ", 1)[-1].strip())


def _terminate(record: dict[str, Any]) -> None:
    """The id may have gone to another process since the record was read, and a record may be forged."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(record["pid"]))
        if holder.start_time(record["pid"]) == record["started"]:
            if not {"ithaca.tools", "ithaca.engine.job.rank"} & set(process.cmdline()):
                raise Refusal(f"{record.get('name')} was not started by `ithaca train`. Stop it where it was started.")
            process.terminate()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    replace_file(path, text)
