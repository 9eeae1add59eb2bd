"""Scores a run's milestones between its steps, on the ranks that train."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ...parallel_state.errors import Failure, Interrupted
from ..config.schema import Config
from ..evaluation.milestones import check_milestones, lacks_scores
from ..evaluation.suite import Suite
from ..job.job import Job
from ..job.status import is_kept
from ..job.team import Team
from ..runtime.sharded_model import ShardedModel
from ..storage.checkpoints import step_name


class MilestoneScoring:
    """All ranks make one, and call it together. Without `eval.milestones=in_job`, no step is due."""

    def __init__(self, config: Config, job: Job, note: Callable[[str], None], stack: ExitStack) -> None:
        self._config, self._job, self._note, self._team = config, job, note, Team(job.host_group, job.tick)
        self._command = shlex.join(["ithaca", "eval", config.run.dir, "--milestones"])
        self._suite: Suite | None = None
        check_milestones(config, note)
        if config.eval.milestones == "in_job":
            self._suite = stack.enter_context(closing(Suite(config, self._team, note)))
            with suppress(Interrupted):  # The first step hears of the stop.
                self._suite.open_benchmarks(job)
        elif config.eval.milestones == "chained" and not is_kept():
            note(f"warning: eval.milestones=chained has no effect outside `ithaca submit`. Run `{self._command}`.")

    def due(self, step: int) -> bool:
        config = self._config
        return bool(self._suite and step) and (config.checkpoint.is_milestone(step) or step == config.train.steps)

    def was_missed(self, step: int) -> bool:
        return self.due(step) and self._team.lead(lambda: lacks_scores(self._config, step))

    def score(self, step: int, model: ShardedModel, dtype: str) -> bool:
        """Returns whether a stop signal cut it short. A task's failure is no reason to end the training."""
        config, name = self._config, step_name(step)
        folder = Path(config.eval.dir or Path(config.run.dir, "eval"), name)
        assert self._suite
        try:
            results = self._suite.results_in(folder, str(config.checkpoint_dir / name), step, dtype)
            self._suite.measure(model, self._job, results)
            self._team.each(lambda: results and results.record_as_milestone(config, step))
        except Failure as error:
            is_stop = isinstance(error, Interrupted)
            self.leave_out(step, f"it was {error}." if is_stop else str(error))
            return is_stop
        return False

    def leave_out(self, step: int, reason: str) -> None:
        later = f"\nA resume from that step scores it, and so does `{self._command}`."
        self._note(f"warning: step {step} is not scored: {reason}{later * bool(self._config.checkpoint.every)}")
