"""Checks a whole recipe before one of its stages trains: those that are finished, and those still to come."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Refusal
from ..checkpoint.folder import has_saved
from ..config.difference import changed_keys, changed_line, check_same_file
from ..config.recipe import Recipe
from ..config.schema import Config
from ..config.stages import naming
from ..config.stored import stored_config, value_at
from ..job.report import show
from ..plan.estimate import Cluster, plan_for
from ..plan.report import verdict
from ..storage.checkpoints import CHECKPOINTS, newest_first, step_of
from ..storage.locations import exists, locate
from ..training.checkpoint_dir import check_owner
from ..training.recipe_folder import is_finished, newest_saved
from ..watch.metrics_file import NAME as METRICS
from ..weights.inheritance import inherit
from .inputs import check_stage
from .tasks import check_tasks

# A finished stage would have ended with the same weights whatever these are.
_WATCHING = ("checkpoint.every", "checkpoint.keep", "checkpoint.milestone", "log.", "eval.", "profile.")


def check_recipe(recipe: Recipe, first: str, cluster: Cluster) -> None:
    check_finished_stages(recipe, first, show)
    earlier = None
    for name in recipe.chosen_from(first):
        with naming(name):
            config, notes = inherit(recipe.stages[name], planned=earlier)
            plan = plan_for(config, cluster)
            earlier = check_stage(config, earlier, cluster.ranks, notes.append)
            if name != first:
                check_tasks(config, notes.append, trains=True, is_submitted=False)
        if name != first:  # The first is about to print its own.
            for note in notes + [f"warning: {verdict(plan)}"] * (not plan.fits):
                if note.startswith("warning: "):
                    show(note.replace("warning: ", f"warning: stage {name}: ", 1))


def check_starts_at_an_end(config: Config) -> None:
    """The stage before may have gone on from an older checkpoint than expected, and so have ended at another step."""
    start = locate(config.model.init)
    if (last := value_at(stored_config(start), "train.steps")) not in (None, step_of(start)):
        raise Refusal(f"the stage before has ended at step {last}, and not with {start}. Run the same command again.")


def check_finished_stages(recipe: Recipe, first: str, note: Callable[[str], None]) -> None:
    """Refuses a folder that does not hold what the recipe says of the stages before `first`."""
    if has_saved(recipe.dir) or os.path.exists(Path(recipe.dir, METRICS)):
        raise Refusal(
            f"run.dir={recipe.dir} holds a run without stages. Choose another run.dir; to go on from that run, give "
            f"model.init={recipe.dir} too."
        )
    if recipe.checkpoint_dir and has_saved(recipe.checkpoint_dir):
        raise Refusal(f"checkpoint.dir={recipe.checkpoint_dir} holds a run without stages. Choose another.")
    for line in recipe.notes:
        note(line)
    names, configs = list(recipe.stages), list(recipe.stages.values())
    newest, start = newest_saved(recipe), names.index(first)
    if start > newest and not is_finished(configs[start - 1]):
        raise Refusal(f"stage {first} starts from {names[start - 1]}, which is not finished. Leave out run.stage.")
    for index, (name, config) in enumerate(recipe.stages.items()):
        is_past = index < max(newest, start)
        if stored := next(filter(None, map(stored_config, newest_first(config.checkpoint_dir))), None):
            with naming(name):
                check_owner(config)
                _check_unchanged(name, config, stored, is_past, follows=index > 0)
        elif is_past:
            note(f"stage {name} has no checkpoint, so its keys are not compared with any that it trained with")


def _check_unchanged(name: str, config: Config, stored: dict[str, Any], is_past: bool, follows: bool) -> None:
    check_same_file(config, stored)
    init = str(value_at(stored, "model.init"))
    # The recipe's folder may have moved, so only the stage and the step count.
    if follows and _stage_and_step(init) != _stage_and_step(config.model.init):
        raise Refusal(
            f"it began with {init}, and would now begin with {config.model.init}. Set the stages before it back, or "
            "give it and those after it new names, so that they start again."
        )
    if not is_past:
        return
    # The stage's own weights would hide an edit of `model`, so it inherits from its first ones while they are there.
    is_gone = config.model.init_is_a_path and not exists(config.model.init)
    config = inherit(config, weights=None if is_gone else "init").config
    passed_over = ("data.valid", *["model.init"] * follows)
    if (saved := step_of(newest_first(config.checkpoint_dir)[0]) or 0) == config.train.steps:
        passed_over += ("train.steps", "train.tokens")  # A stage may be ended early, where it has saved.
    elif saved > config.train.steps:
        raise Refusal(
            f"it has saved step {saved:,}, and its budget now ends at step {config.train.steps:,}. To end it there and "
            f"go on with the next, give stages.{name}.train.steps={saved}."
        )
    if keys := [key for key in changed_keys(config, stored) if not (key.startswith(_WATCHING) or key in passed_over)]:
        values = config.model_dump(mode="json")
        changes = "".join(f"\n  {changed_line(key, value_at(stored, key), value_at(values, key))}" for key in keys)
        raise Refusal(
            f"it is finished, so these would have no effect:{changes}\nSet them back. To change a later stage alone, "
            f"write the key there, or give stages.NAME.{keys[0]}=...; to train {name} again, give it and the stages "
            "after it new names."
        )


def _stage_and_step(checkpoint: str) -> tuple[str, str]:
    folder = (path := locate(checkpoint)).parent
    return (folder.parent if folder.name == CHECKPOINTS else folder).name, path.name
