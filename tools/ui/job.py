"""The page treats a config as a recipe of one stage, whose name is empty."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ...engine.config.dump import dump_config, dump_recipe
from ...engine.config.load import load_config_or_recipe
from ...engine.config.recipe import Recipe
from ...engine.config.schema import Config
from ...engine.config.stages import naming


@dataclass(frozen=True)
class Job:
    stages: dict[str, Config]
    recipe: Recipe | None = None

    @classmethod
    def load(cls, source: Path, overrides: list[str]) -> "Job":
        loaded = load_config_or_recipe(source, overrides)
        return cls(loaded.stages, loaded) if isinstance(loaded, Recipe) else cls({"": loaded})

    def yaml(self) -> str:
        return dump_recipe(replace(self.recipe, stages=self.stages)) if self.recipe else dump_config(self.stages[""])


def in_stage(name: str) -> AbstractContextManager[None]:
    """Puts a stage's name before the message of an error."""
    return naming(name) if name else nullcontext()
