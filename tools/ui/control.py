"""Launches, stops and resumes runs, by the same commands that a user would type."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import psutil

from ...engine.checkpoint import holder
from ...engine.cluster import commands
from ...engine.config.data import FILES
from ...engine.config.dump import dump_config
from ...engine.config.environment import store_environment
from ...engine.config.load import load_config
from ...engine.config.schema import Config
from ...engine.config.stored import stored_batches
from ...engine.data.files import STDLIB, find_files
from ...engine.plan import report
from ...engine.plan.estimate import changed, plan_for
from ...engine.storage.checkpoints import resumed_from
from ...models.architecture import spells_out
from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.textfiles import replace_file
from ..launch import checked_world_size
from .folder import DIRECTORY, LAUNCH, LAUNCH_CONFIG, LOG, STOP, RunsFolder
from .form import Invalid, PlanForm, blaming, checked_overrides, new_run
from .states import ACTIVE, RunState, States

Where = Literal["local", "slurm"]
ITHACA = [sys.executable, "-P", "-m", "ithaca.tools"]


class Control:
    def __init__(self, folder: RunsFolder, states: States) -> None:
        self._folder, self._states = folder, states
        self._busy: dict[Path, object] = {}

    def launch(self, choices: PlanForm, name: str, where: Where) -> dict[str, Any]:
        config, cluster = choices.load(self._folder)
        with blaming("layout"):
            plan = plan_for(config, cluster)
        if not plan.fits:
            raise Refusal(f"{report.verdict(plan)} Pick a layout that does.")
        if not config.data.train:
            raise Invalid("data", "A run needs data: give Megatron prefixes, or raw files.")
        with blaming("data"):
            for path in {entry.path for entry in config.data.train if entry.type == FILES} - {STDLIB}:
                find_files(path)
        run = new_run(self._folder, name)
        if os.path.lexists(run) or any(other in run.parents for other in self._folder.runs().values()):
            raise Invalid("name", "This name is taken, or lies inside a run. Choose another, or resume it under Runs.")
        with self._alone(run):
            run.mkdir(parents=True)
            try:
                self._start(run, config, where, cluster.ranks, Path.cwd())
            except (Failure, OSError) as error:
                if isinstance(error, Refusal) or not (run / "slurm").exists():
                    shutil.rmtree(run)  # Nothing has started, so the name is free again.
                raise
        return {"name": str(run.relative_to(self._folder.root))}

    def resume(self, name: str, where: Where, ranks: int = 1, overrides: str = "") -> dict[str, Any]:
        """`ranks` is for a local start. Slurm gets the nodes that the config names."""
        with self._alone(path := self._folder.run(name)):
            self._folder.check_writable(path)
            run = self._fresh_state(path)
            if run.state in ACTIVE:
                raise Refusal(f"The run is {run.state} ({run.owner}). Stop it first.")
            config = self._own_config(run, checked_overrides(overrides, self._folder))
            if (config.run.stop_at_step or float("inf")) <= run.saved_step:
                config = changed(config, run={"stop_at_step": None})
            if checkpoint := resumed_from(path, config.checkpoint.rollback_to):
                config.recount_steps(stored_batches(checkpoint))
            if run.saved_step >= config.train.steps and not config.checkpoint.rollback_to:
                raise Refusal(f"The run is at step {run.saved_step:,}. To go on, give a higher train.steps.")
            self._start(path, config, where, ranks, _working_directory(run, Path(config.run.dir)))
        return {}

    def stop(self, name: str) -> dict[str, Any]:
        with self._alone(path := self._folder.run(name)):
            self._folder.check_writable((path / STOP).parent)
            run = self._fresh_state(path)
            # A recipe's job holds the folder of one of its stages.
            stages = [self._states.of(each) for each in self._folder.entries(path) if (each / holder.FOLDER).is_dir()]
            if (
                run.job
                and any(each.held and each.last_job == run.job.id for each in (run, *stages))
                and not run.job.waits
            ):
                commands.save_and_end(run.job.id)
            elif run.job:  # It has nothing to save.
                commands.cancel(run.job.id)
            elif run.process:
                _terminate(run.process)
            elif run.owner:
                raise Refusal(f"The run is {run.owner}, out of this server's reach. Send it SIGTERM there: it saves.")
            else:
                raise Refusal(f"The run is {run.state} already.")
            _write(path / STOP, run.owner)
            if run.job:
                self._states.refresh()
        return {}

    def _start(self, run: Path, config: Config, where: Where, ranks: int, cwd: Path) -> None:
        if where == "local":
            checked_world_size(config, ranks)
        _write(run / LAUNCH_CONFIG, dump_config(store_environment(changed(config, run={"dir": str(run)}))))
        _write(run / DIRECTORY, str(cwd))
        if where == "slurm":
            _submit(run, cwd)
            self._states.refresh()
        else:
            _train(run, cwd, ranks)

    def _fresh_state(self, run: Path) -> RunState:
        if os.path.isdir(run / "slurm"):
            self._states.refresh()
        return self._states.of(run)

    def _own_config(self, run: RunState, overrides: list[str]) -> Config:
        """A resolved config loads with no other file. Another user's could make the job run anything."""
        if run.config.get("stages"):
            raise Refusal(f"The page does not resume a recipe's stages. Train or submit {run.config_path} instead.")
        model = run.config.get("model")
        resolved = "extends" not in run.config and isinstance(model, dict) and spells_out(model)
        if not (resolved and run.config_path.stat().st_uid == os.getuid()):
            raise Refusal("The run has no resolved config.yaml of yours. Resume it from the command line.")
        return load_config(run.config_path, overrides)

    @contextmanager
    def _alone(self, run: Path) -> Iterator[None]:
        """A second click must not start a second job."""
        if self._busy.setdefault(run, mine := object()) is not mine:
            raise Refusal("The run is being started or stopped already.")
        try:
            yield
        finally:
            del self._busy[run]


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


def _working_directory(run: RunState, run_dir: Path) -> Path:
    """Returns where the run's relative paths begin. A relative `run.dir` shows that; otherwise the page noted it."""
    start = Path(*run.path.parts[: len(run.path.parts) - len(run_dir.parts)])
    if not run_dir.is_absolute() and start / run_dir == run.path:
        return start
    noted = run.folder.tail(run.path / DIRECTORY).text
    return Path(noted) if os.path.isdir(noted) else Path.cwd()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    replace_file(path, text)
