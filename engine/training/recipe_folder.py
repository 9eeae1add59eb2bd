"""How far a recipe has come, by the checkpoints in its folder. It needs no torch."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.textfiles import replace_file
from ..checkpoint.contents import Contents
from ..checkpoint.folder import CheckpointFolder, has_saved
from ..config.dump import dump_recipe
from ..config.environment import store_environment
from ..config.recipe import Recipe
from ..config.schema import Config
from ..storage.checkpoints import CONFIG, newest_first
from .checkpoint_dir import write_link
from .run_folder import write_in_run_dir
from .stored_metrics import restore_metrics


def is_finished(config: Config) -> bool:
    with suppress(OSError, Refusal):  # Opening the run says what is wrong.
        folder, rollback_to = CheckpointFolder(config.checkpoint_dir), config.checkpoint.rollback_to
        goes_back = rollback_to and folder.rollback_target(rollback_to)[1]
        return not goes_back and max(folder.steps(), default=0) >= config.train.steps
    return False


def newest_saved(recipe: Recipe) -> int:
    """Returns the index of the last stage that has a checkpoint, or 0."""
    return max((index for index, config in enumerate(recipe.stages.values()) if has_saved(config.saves_in)), default=0)


def stage_under_way(recipe: Recipe) -> str:
    """Returns the chosen stage at which a start begins. If all are finished, it is the last."""
    names, index = list(recipe.stages), newest_saved(recipe)
    config = recipe.stages[names[index]]
    index += is_finished(config) and config.run.stop_at_step != config.train.steps
    return names[min(max(index, names.index(recipe.chosen[0])), names.index(recipe.chosen[-1]))]


def write_recipe(recipe: Recipe) -> None:
    stages = {name: store_environment(config, recipe.dir) for name, config in recipe.stages.items()}
    write_in_run_dir(Path(recipe.dir, CONFIG), dump_recipe(replace(recipe, stages=stages)))


def restore_finished_stages(recipe: Recipe, first: str) -> None:
    """Gives the stages before `first` their folders back from `checkpoint.dir`, since no start will."""
    for config in [*recipe.stages.values()][: [*recipe.stages].index(first)]:
        run_dir = Path(config.run.dir)
        if config.checkpoint.dir and not run_dir.exists() and (saved := newest_first(config.checkpoint_dir)):
            with suppress(OSError, Failure):  # The recipe goes on without them.
                run_dir.mkdir()
                replace_file(run_dir / CONFIG, Contents.of(saved[0]).read(CONFIG))
                write_link(config)
                restore_metrics(saved[0], run_dir)
