"""Works out how a run or a recipe would go on, from its stored config and what is typed beside it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...engine.checkpoint.folder import CheckpointFolder
from ...engine.config.schema import Config
from ...engine.config.stored import stored_batches, value_at
from ...engine.plan.estimate import changed
from ...engine.storage.checkpoints import newest_first, step_name, step_of
from ...engine.storage.locations import Location, in_bucket
from ...models.architecture import spells_out
from ...parallel_state.errors import Refusal
from .folder import DIRECTORY
from .job import Job, in_stage
from .overrides import Overrides
from .states import RunState
from .wording import blaming


class Resumption:
    def __init__(self, run: RunState, overrides: str) -> None:
        _check_is_own(run)
        self.directory = _working_directory(run)
        self._markers: list[Location] = []
        with blaming("overrides"):
            typed = Overrides(overrides)
            job = Job.load(run.config_path, [*typed.words, *self._places(run)])
            stages, starts = {}, {}
            for name, config in job.stages.items():
                with in_stage(name):
                    goes_back = typed.gives("checkpoint.rollback_to", name)
                    stages[name], starts[name] = self._going_on(config, goes_back)
            self.job = replace(job, stages=stages)
            newest = max((index for index, step in enumerate(starts.values()) if step), default=0)
            left = [name for name in list(stages)[newest:] if starts[name] < stages[name].train.steps]
            if not left:
                last, config = [*stages.items()][-1]
                key = f"stages.{last}." * bool(last) + ("train.tokens" if config.train.tokens else "train.steps")
                raise Refusal(f"The run has saved its last step, {starts[last]:,}. To go on, give a higher {key}.")
        self.to_train, self._stage, self._step = Job({name: stages[name] for name in left}), left[0], starts[left[0]]

    def summary(self) -> dict[str, Any]:
        config = self.job.stages[self._stage]
        return {"stage": self._stage, "from": self._step, "to": config.last_step, "slurm_ranks": config.slurm.ranks}

    @contextmanager
    def repeating_its_rollback(self) -> Iterator[None]:
        """A rollback leaves a marker, so that a requeued job does not repeat it. One that is typed again is meant."""
        for marker in self._markers:
            marker.unlink()
        try:
            yield
        except BaseException:
            for marker in self._markers:
                CheckpointFolder.mark(marker)
            raise

    def _places(self, run: RunState) -> list[str]:
        """The run may have moved, and the server may have another working directory."""
        places = {"run.dir": str(run.path)}
        place = value_at(run.config, "checkpoint.dir")
        if isinstance(place, str) and place != "null" and not in_bucket(place):
            places["checkpoint.dir"] = str(self.directory / os.path.expanduser(place))
        return [f"{key}={json.dumps(path, ensure_ascii=False)}" for key, path in places.items()]

    def _going_on(self, config: Config, goes_back: bool) -> tuple[Config, int]:
        """Returns the config without the keys that an earlier start has used up, and the step that it starts from."""
        folder = CheckpointFolder(config.checkpoint_dir)
        checkpoint = next(iter(newest_first(folder.path)), None)
        if goes_back and (target := config.checkpoint.rollback_to):
            step, is_pending = folder.rollback_target(target)
            if step not in folder.steps():
                raise Refusal(f"The checkpoint of step {step:,} is gone. Choose one that the run has.")
            checkpoint = folder.path / step_name(step)
            self._markers += [] if is_pending else [folder.rollback_marker(step)]
        else:
            config = changed(config, checkpoint={"rollback_to": None})
        step = (checkpoint and step_of(checkpoint)) or 0
        if (config.run.stop_at_step or float("inf")) <= step:
            config = changed(config, run={"stop_at_step": None})
        if checkpoint:
            config.recount_steps(stored_batches(checkpoint))
        return config, step


def _check_is_own(run: RunState) -> None:
    """A resolved config loads with no other file. Another user's could make the job run anything."""
    models = [stage.config.get("model") for stage in run.stages]
    is_resolved = "extends" not in run.config and all(isinstance(each, dict) and spells_out(each) for each in models)
    if not (is_resolved and run.config_path.stat().st_uid == os.getuid()):
        raise Refusal("The run has no resolved config.yaml of yours. Resume it from the command line.")


def _working_directory(run: RunState) -> Path:
    """Returns where the run's relative paths begin. A relative `run.dir` shows that; otherwise the page noted it."""
    run_dir = Path(str(value_at(run.config, "run.dir")))
    start = Path(*run.path.parts[: len(run.path.parts) - len(run_dir.parts)])
    if not run_dir.is_absolute() and start / run_dir == run.path:
        return start
    noted = run.folder.tail(run.path / DIRECTORY).text
    return Path(noted) if os.path.isdir(noted) else Path.cwd()
