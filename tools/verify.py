"""`ithaca verify` compares a layout with one rank. For a recipe it does so for each stage."""

from ..engine.config.load import load_config_or_recipe
from ..engine.config.recipe import Recipe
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
    first = next(iter(recipe.stages.values()))
    for name in recipe.chosen:
        # The stage's own first weights may not exist yet, and any weights show whether a layout is right.
        config = changed(recipe.stages[name], model={"init": first.model.init, "init_keep": []})
        if is_rank_0():
            show(recipe.title(name))
        with naming(name):
            if launch(_MAIN, config, nproc):
                return
