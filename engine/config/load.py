"""From a file or preset and its overrides to a checked `Config`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...models.hub import unpinned
from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path
from ..storage.locations import Location, checked_location, locate
from .effects import check_effects
from .keys import BUCKET_KEYS, paths_among
from .layers import Stack
from .messages import explain
from .precedence import precedence
from .presets import find
from .recipe import Recipe
from .run import RunConfig
from .schema import Config
from .stages import Stages, naming
from .stored import saved_stages


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Loads a YAML file or a preset, and applies overrides such as `optimizer.lr=3e-4`.

    Of a recipe, it loads the stage that `run.stage` names.
    """
    return _one_run(load_config_or_recipe(source, overrides), str(source))


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Loads a config that has `stages`. The result's `stages` maps their names to their configs, in order."""
    if not isinstance(recipe := load_config_or_recipe(source, overrides), Recipe):
        raise Refusal(f"{source} has no stages; load it with load_config")
    return recipe


def load_config_or_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Config | Recipe:
    path = find(str(source), Path())
    stack = Stack()
    stack.add_data({"run": {"dir": f"runs/{path.stem}"}}, "the default", Path())
    stack.add_file(path)
    stack.add_overrides([overrides] if isinstance(overrides, str) else overrides)
    loaded = _with_stages(stack, str(source))
    for run in [config.run for config in (loaded.stages.values() if isinstance(loaded, Recipe) else [loaded])]:
        if stack.setter("run.dir") == 0:  # It is the default, which other files of this name share.
            run.named_after = os.path.relpath(path.resolve()) if path == Path(source).expanduser() else path.stem
        elif stack.setter("run.dir") > stack.setter("run.named_after"):
            run.named_after = None
    return loaded


def load_pretrained(name: str, overrides: Sequence[str]) -> Config:
    """Returns the config that evaluates a Hugging Face model, from a folder or the hub."""
    stack, folder = Stack(), f"runs/{Path(unpinned(name)).resolve().name}"
    model = {"hf": name, "init": "pretrained"}
    stack.add_data({"model": model, "eval": {"weights": "init"}, "run": {"dir": folder}}, "CONFIG", Path())
    stack.add_overrides(overrides)
    return _one_run(_with_stages(stack, name), name)


def config_from_dict(data: dict[str, Any]) -> Config:
    """Returns the config in a dict shaped like the YAML, with the same checks. `data` is left unchanged."""
    stack = Stack()
    stack.add_data(data, "the config", Path())
    return _one_run(_with_stages(stack, "the config"), "the config")


def _one_run(loaded: Config | Recipe, name: str) -> Config:
    if not isinstance(loaded, Recipe):
        return loaded
    if len(loaded.chosen) > 1:
        raise Refusal(
            f"{name} has the stages {', '.join(loaded.chosen)}, and this takes one run. Name one, as in "
            f"run.stage={loaded.chosen[-1]}. `ithaca train`, `submit` and `plan` take them all, as does load_recipe."
        )
    return loaded.stages[loaded.chosen[0]]


def _with_stages(stack: Stack, source: str) -> Config | Recipe:
    stages, chosen = Stages(stack), stack.value("run", "stage") or []
    if not stages.by_name:
        if chosen:
            raise Refusal(f"{stack.origin('run.stage')}: run.stage has no effect, since {source} has no stages")
        return _checked(stack, source)
    folder = stack.value("run", "dir") if stack.origin("run.dir") else RunConfig().dir
    checkpoint_dir = stack.value("checkpoint", "dir")
    if not (isinstance(folder, str) and isinstance(checkpoint_dir, str | None) and isinstance(chosen, list)):
        raise Refusal(f"{source}: run.dir and checkpoint.dir each take a folder, and run.stage the names of stages")
    recipe = Recipe(folder, checkpoint_dir=checkpoint_dir)
    for name in stages.by_name:
        with naming(name):
            config = _checked(stages.stack(name, recipe), source)
            config.run.stage = []
            has_warmup = any(stages.own(name, "optimizer", f"warmup_{unit}") for unit in ("steps", "tokens"))
            recipe.add(name, config, stages.own(name, "model", "init_keep") is not None, has_warmup)
        recipe.notes += stages.replaced_keys(name)
    recipe.choose(chosen, stack.origin("run.stage"))
    return recipe


def _checked(stack: Stack, name: str) -> Config:
    for layer in stack.layers:  # A recipe's folder stands for its last stage, even if that has yet to start.
        for section, key in ("model", "init"), ("eval", "weights"):
            if isinstance(path := layer.get(section, key), str) and (stages := _stages_in(path)):
                layer.values[section][key] = str(stages[-1])
    values = stack.merged()
    for key, path in paths_among(values):
        (checked_location if key in BUCKET_KEYS else local_path)(path, f"{stack.origin(key)}: {key}")
    values.get("model", {}).update(precedence(stack))
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise Refusal(explain(error, values, stack, name)) from error
    if config.model.init == "pretrained" and not config.model.hf:
        raise Refusal(
            f"{stack.origin('model.init')}: model.init=pretrained takes the weights of model.hf, which is not set; "
            "set it to a Hugging Face folder or hub id"
        )
    check_effects(config, stack)
    return config


def _stages_in(path: str) -> list[Location]:
    with suppress(Refusal):  # A wrong address is refused below, with its key.
        return saved_stages(locate(path))
    return []
