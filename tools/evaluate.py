"""`ithaca eval` scores the weights of a config, a run or a checkpoint."""

from ..engine.checkpoint.folder import has_saved
from ..engine.config.schema import Config
from ..engine.config.stored import saved_stages
from ..engine.storage.checkpoints import step_of
from ..engine.storage.locations import checked_location, locate
from ..parallel_state.errors import Refusal
from .launch import launch, world_size
from .weights import resolved, typed_keys


def evaluate(source: str, overrides: list[str], nproc: int | None, milestones: bool = False) -> None:
    ranks = world_size(nproc)
    if not milestones:
        launch("ithaca.engine.evaluation.evaluate:evaluate", resolved(source, overrides, ranks), nproc)
        return
    stages = [] if "run.stage" in typed_keys(overrides) else saved_stages(checked_location(source, "CONFIG"))
    configs = [resolved(each, overrides, ranks) for each in [*filter(has_saved, map(str, stages))] or [source]]
    configs = [config for config in configs if config.eval.tasks] or configs
    for config in configs:
        check_for_milestones(config)
    for config in configs:
        if launch("ithaca.engine.evaluation.evaluate:evaluate_milestones", config, nproc):
            return


def check_for_milestones(config: Config) -> None:
    if not config.eval.tasks:
        raise Refusal("--milestones needs eval.tasks. Name the tasks to score.")
    if (weights := config.eval.weights) and not (config.holds(weights) and step_of(locate(weights)) is None):
        raise Refusal(
            f"--milestones scores the checkpoints of {config.saves_in}, and not the weights {weights}. "
            "Give the run's folder as CONFIG, without eval.weights or model.init."
        )
