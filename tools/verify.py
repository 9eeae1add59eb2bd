"""`ithaca verify` compares a layout with one rank. For a recipe it does so for each stage."""

from ..engine.config.load import load_config, load_config_or_recipe
from ..engine.config.recipe import Recipe
from ..engine.config.schema import Config
from ..engine.config.stages import naming
from ..engine.job.report import show
from ..engine.plan.estimate import changed
from .launch import checked_world_size, is_rank_0, launch

_MAIN = "ithaca.engine.diagnostics.verify:verify"


def verify(source: str, overrides: list[str], nproc: int | None) -> None:
    recipe = load_config_or_recipe(source, overrides)
    if not isinstance(recipe, Recipe):
        launch(_MAIN, recipe, nproc)
        return
    for name in recipe.chosen:
        with naming(name):
            checked_world_size(recipe.stages[name], nproc)
    for name in recipe.chosen:
        if is_rank_0():
            show(recipe.title(name))
        with naming(name):
            if launch(_MAIN, _on_first_weights(recipe, name), nproc):
                return


def one_config(source: str, overrides: list[str]) -> Config:
    """A Slurm job has one size, so of a recipe it verifies the stage that `run.stage` names."""
    loaded = load_config_or_recipe(source, overrides)
    if isinstance(loaded, Recipe) and len(loaded.chosen) == 1:
        return _on_first_weights(loaded, loaded.chosen[0])
    return load_config(source, overrides)


def _on_first_weights(recipe: Recipe, stage: str) -> Config:
    """The stage's own first weights may not exist yet, and any weights show whether a layout is right."""
    first = next(iter(recipe.stages.values()))
    return changed(recipe.stages[stage], model={"init": first.model.init, "init_keep": []})
