"""Scores a run's milestones between its steps, on the ranks that train."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ...parallel_state.errors import Failure, Interrupted
from ..config.schema import Config
from ..evaluation.milestones import check_milestones, lacks_scores
from ..evaluation.results import Results
from ..evaluation.suite import Suite
from ..job.job import Job
from ..job.status import is_kept
from ..job.team import Team
from ..runtime.sharded_model import ShardedModel
from ..storage.checkpoints import step_name
from ..watch.scores import attempt_file


class MilestoneScoring:
    """All ranks make one, and call it together. Without `eval.milestones=in_job`, no step is due."""

    def __init__(self, config: Config, job: Job, note: Callable[[str], None], stack: ExitStack) -> None:
        self._config, self._job, self._note, self._team = config, job, note, Team(job.host_group, job.tick)
        self._command = shlex.join(["ithaca", "eval", config.run.dir, "--milestones"])
        self._run_dir = Path(config.run.dir)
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
        """Scoring that has killed the job once, as by running out of memory, must not keep the run from going on."""
        if not (self.due(step) and self._team.lead(lambda: lacks_scores(self._config, step))):
            return False
        if has_failed := self._team.lead(attempt_file(self._run_dir, step).exists):
            self.leave_out(step, "the last job died while it scored that step.", on_resume=False)
        return not has_failed

    def score(self, step: int, model: ShardedModel, dtype: str) -> bool:
        """Returns whether a stop signal cut it short. A task's failure is no reason to end the training."""
        config, name, attempt = self._config, step_name(step), attempt_file(self._run_dir, step)
        folder, was_stopped = Path(config.eval.dir or self._run_dir / "eval", name), False
        assert self._suite
        self._on_rank_0(lambda: (attempt.parent.mkdir(exist_ok=True), attempt.touch()))

        def record(results: Results, task: str) -> None:
            results.record_as_milestone(config, step, task)

        try:
            results = self._suite.results_in(folder, str(config.checkpoint_dir / name), step, dtype)
            self._suite.measure(model, self._job, results, record)
        except Failure as error:
            was_stopped = isinstance(error, Interrupted)
            self.leave_out(step, f"it was {error}." if was_stopped else str(error), on_resume=was_stopped)
        self._on_rank_0(attempt.unlink)
        return was_stopped

    def leave_out(self, step: int, reason: str, on_resume: bool = True) -> None:
        """A run that has trained its last step is not resumed."""
        resumed = ", and so does a resume from that step" * (on_resume and step < self._config.train.steps)
        later = f"\n`{self._command}` scores it{resumed}." * bool(self._config.checkpoint.every)
        self._note(f"warning: step {step} is not scored in full: {reason}{later}")

    def _on_rank_0(self, change: Callable[[], object]) -> None:
        if self._job.rank == 0:
            with suppress(OSError):  # Writing the scores says what is wrong with the folder.
                change()
