"""A verb that reads one run takes one stage of a recipe."""

import json
from pathlib import Path

from ..engine.checkpoint.folder import has_saved
from ..engine.config.load import load_config_or_recipe, load_recipe
from ..engine.config.recipe import Recipe
from ..engine.config.stored import saved_stages, stage_folders
from ..engine.job.report import say
from ..engine.storage.checkpoints import CHECKPOINTS, CONFIG, STAGES
from ..engine.storage.locations import Location, checked_location, in_bucket
from ..engine.training.recipe_folder import newest_saved


def one_stage(source: str, overrides: list[str], when_finished: bool = False) -> tuple[str, list[str]]:
    """Returns the arguments for the stage of `run.stage`, or else the newest that has saved. Others stay as they are.

    A job that waits for the recipe asks for the stage that is the newest `when_finished`.
    """
    if in_bucket(source) or Path(source, STAGES).expanduser().is_file():
        return str(newest_stage(checked_location(source, "CONFIG"))), overrides
    folder, named = Path(source).expanduser(), [each for each in overrides if key_of(each) == "run.stage"]
    if stage_folders(folder):
        recipe = load_recipe(folder / CONFIG, [f"run.dir={json.dumps(str(folder))}", *named])
        stage = folder / _pick(recipe, when_finished)
        if (stage / CONFIG).exists():
            return str(stage), [each for each in overrides if each not in named]
        source, overrides = str(folder / CONFIG), [f"run.dir={json.dumps(str(folder))}", *overrides]
    elif (folder / CONFIG).is_file() or folder.parent.name == CHECKPOINTS or has_saved(source):
        return source, overrides
    if isinstance(recipe := load_config_or_recipe(source, overrides), Recipe):
        return source, [*overrides, f"run.stage={json.dumps([_pick(recipe, when_finished)])}"]
    return source, overrides


def newest_stage(folder: Location) -> Location:
    """Returns the folder of a recipe's newest stage that has saved. Any other folder stays as it is."""
    stages = saved_stages(folder.expanduser())
    if not (saved := [stage for stage in stages if has_saved(str(stage))]):
        return folder
    if saved[-1] != stages[-1]:
        say(f"warning: the stage {stages[-1].name} of {folder} has no checkpoint yet, so this takes {saved[-1].name}")
    return saved[-1]


def _pick(recipe: Recipe, when_finished: bool) -> str:
    newest = list(recipe.stages)[newest_saved(recipe)]
    return newest if newest in recipe.chosen and not when_finished else recipe.chosen[-1]


def key_of(override: str) -> str:
    return override.partition("=")[0].strip()
