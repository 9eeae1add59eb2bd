"""Tells which of a run's steps are to be scored, and which still lack their scores. It imports no torch."""

from collections.abc import Callable
from pathlib import Path

from ...parallel_state.errors import Refusal
from ..checkpoint.folder import MILESTONE
from ..config.schema import Config
from ..config.stored import stored_config, value_at
from ..storage.checkpoints import newest_first, step_of
from ..storage.locations import Location, is_present, locate
from ..watch.scores import is_scored


def check_milestones(config: Config, note: Callable[[str], None]) -> None:
    settings = config.eval
    if settings.milestones and not settings.tasks:
        raise Refusal(f"eval.milestones={settings.milestones}, but eval.tasks is empty. Name the tasks to score.")
    if settings.milestones == "chained" and not config.checkpoint.every:
        raise Refusal(
            "eval.milestones=chained scores checkpoints, and checkpoint.every=0 saves none. "
            "Raise it, or set eval.milestones=in_job."
        )
    if settings.nodes and settings.milestones != "chained":
        note("warning: eval.nodes has no effect without eval.milestones=chained")


def lacks_scores(config: Config, step: int) -> bool:
    return not is_scored(Path(config.run.dir), step, config.eval.settings_by_task(config.data.seq_len))


def unscored_checkpoints(config: Config) -> dict[int, Location]:
    """Returns the run's milestones that lack a score for one of `eval.tasks`, oldest first. Its end counts as one."""
    return {step: path for step, path in saved_milestones(config).items() if lacks_scores(config, step)}


def saved_milestones(config: Config) -> dict[int, Location]:
    saved = {step_of(path) or 0: path for path in reversed(newest_first(locate(config.saves_in)))}
    return {
        step: path
        for step, path in saved.items()
        if config.checkpoint.is_milestone(step)
        or is_present(path / MILESTONE)
        or (step == max(saved) and is_the_end(path))
    }


def is_the_end(checkpoint: Location) -> bool:
    """A budget in tokens may have ended at another step than a config says, so the checkpoint is asked."""
    return step_of(checkpoint) == value_at(stored_config(checkpoint), "train.steps")
