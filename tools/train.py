"""`ithaca train` checks a config and launches its ranks. Each stage of a recipe gets new ones."""

import signal
from functools import partial
from pathlib import Path

from ..engine.checkpoint.holder import note_error
from ..engine.config.load import load_config_or_recipe
from ..engine.config.recipe import Recipe
from ..engine.config.stages import naming
from ..engine.config.stored import is_a_stage
from ..engine.job.heartbeat import STOP_SIGNALS, hold_signals
from ..engine.job.report import show
from ..engine.job.status import Status, tell_keeper
from ..engine.job.supervisor import agreed
from ..engine.storage.checkpoints import CONFIG
from ..engine.training.recipe_folder import is_finished, stage_under_way
from ..engine.watch.loggers import check_loggers
from .launch import checked_world_size, is_rank_0, launch, world_size


def train(source: str, overrides: list[str], nproc: int | None) -> None:
    hold_signals(signal.SIGUSR1)  # Slurm's warning waits until `launch` can pass it on.
    config = load_config_or_recipe(source, overrides)
    if isinstance(config, Recipe):
        return _train_stages(config, nproc)
    check_loggers(config.log)
    if is_a_stage(run_dir := Path(config.run.dir)) and is_rank_0():
        show(
            f"warning: {run_dir} is a stage of a recipe, which will not know of a change made here. "
            f"To go on with the recipe, train its file or {run_dir.parent / CONFIG}, with stages.{run_dir.name}.KEY=..."
        )
    launch("ithaca.engine.cluster.programs:check_and_train", config, nproc, partial(note_error, config.run.dir))


def _train_stages(recipe: Recipe, nproc: int | None) -> None:
    world_size(nproc)  # A wrong --nproc is no stage's fault.
    hold_signals(*STOP_SIGNALS)  # One may come between two stages.
    meeting_place = recipe.stages[recipe.chosen[0]].run.model_copy(update={"dir": recipe.dir})
    names = recipe.chosen_from(agreed(stage_under_way(recipe), meeting_place))
    for name in names:
        with naming(name):
            checked_world_size(recipe.stages[name], nproc)
            check_loggers(recipe.stages[name].log)
    for name, following in zip(names, [*names[1:], None], strict=True):
        config, arguments = recipe.stages[name], (recipe, name, name == names[0])
        on_error = partial(note_error, config.run.dir)
        if launch("ithaca.engine.cluster.programs:train_stage", config, nproc, on_error, arguments):
            signal.raise_signal(signal.SIGUSR1)  # If rank 0 has not heard of it, the next stage's ranks will.
        if not following:
            return
        stops = not config._hands_over or bool(signal.sigpending() & set(STOP_SIGNALS))
        if agreed("stop" if stops else "go on", meeting_place) == "stop":
            return _say_where_it_stopped(recipe, name, following)


def _say_where_it_stopped(recipe: Recipe, name: str, following: str) -> None:
    if not is_rank_0():
        return
    config = recipe.stages[name]
    if config._hands_over:
        tell_keeper(Status.PAUSED)
    if is_finished(config):
        again = "Run the same command" if config._hands_over else "Train again without that run.stop_at_step"
        show(f"Stopped before the stage {following}. {again} to go on.")
