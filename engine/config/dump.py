"""From a `Config` or a recipe back to YAML that needs no other file."""

from typing import Any

import yaml

from .data import Source
from .recipe import Recipe
from .schema import TWINS, Config
from .values import needs_quotes

_HEADER = """\
# A resolved config: every key, with its value in this run. Train from it as it is, or from an edited copy.
# To take the architecture from another `model.hf`, give that as an override, or delete the architecture's keys.
"""
_RECIPE_HEADER = """\
# A resolved recipe: each stage has every key, and takes none from the stage before. Train from it as it is, or edit it.
"""


def dump_config(config: Config) -> str:
    """Returns YAML that loads to the same run with no other file and no network."""
    return _HEADER + _as_yaml(_values(config))


def dump_recipe(recipe: Recipe) -> str:
    """Returns YAML that loads to the same stages with no other file and no network."""
    stages = [{"name": name, "resolved": True} | _values(config) for name, config in recipe.stages.items()]
    run = {"dir": recipe.dir, "named_after": stages[0]["run"]["named_after"]}
    for stage in stages:
        stage["run"] = {key: value for key, value in stage["run"].items() if key not in run}
        del stage["checkpoint"]["dir"]
    for stage in stages[1:]:
        del stage["model"]["init"]
    return _RECIPE_HEADER + _as_yaml({"run": run, "checkpoint": {"dir": recipe.checkpoint_dir}, "stages": stages})


def _values(config: Config) -> dict[str, Any]:
    values = config.model_dump(mode="json")
    for section, (derived, *others) in TWINS:
        if any(values[section].get(name) is not None for name in others):
            del values[section][derived]
    for key in "train", "valid":
        # A plugin's key may be null and have another default.
        given = [
            {name: value for name, value in source.items() if value is not None or name not in Source.model_fields}
            for source in values["data"][key]
        ]
        values["data"][key] = [source["path"] if source.keys() == {"path"} else source for source in given]
    if scaling := config.model.rope_scaling:
        values["model"]["rope_scaling"] = scaling.model_dump(exclude_none=True)
    return values


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = text.isprintable() and not needs_quotes(text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
