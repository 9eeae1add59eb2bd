"""From a file or preset and its overrides to a checked `Config`, and back to YAML."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ...models.hub import unpinned
from ...models.mixers.gated_delta import gated_deltas
from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path
from ..optim.schedules import SCHEDULES, WarmupStableDecay
from ..storage.locations import Location, checked_location, locate
from .data import Source
from .keys import BUCKET_KEYS, needs_quotes, paths_among, shown
from .layers import Stack, find, preset_names
from .messages import explain
from .precedence import precedence
from .recipe import Recipe
from .run import RunConfig
from .schema import TWINS, Config
from .stages import Stages, naming
from .stored import saved_stages

__all__ = ["config_from_dict", "dump_config", "load_config", "load_recipe", "preset_names"]

# A key, the values of it that leave other keys without effect, and those keys.
_SWITCHES: list[tuple[str, Callable[[Any], bool], tuple[str, ...]]] = [
    ("checkpoint.every", lambda every: every == 0, ("every_minutes", "milestone_every", "milestones")),
    ("optimizer.schedule", lambda name: not issubclass(SCHEDULES.all()[name], WarmupStableDecay), ("decay_share",)),
    ("optimizer.spike_factor", lambda factor: factor is None, ("spike_window",)),
    ("model.init", lambda init: init in ("random", "pretrained"), ("init_keep",)),
    ("model.init", lambda init: init == "pretrained", ("init_depth_scaling",)),
    ("parallel.sp", lambda sp: sp == 1, ("sp_overlap",)),
    ("profile.steps", lambda steps: not steps, ("ranks", "memory", "details")),
    ("lora.rank", lambda rank: rank == 0, ("alpha", "targets", "quantize")),
    ("slurm.container", lambda image: image is None, ("container_runtime", "mounts")),
]
_ALSO_OFF = {"parallel.sp_overlap": 1}  # Like its default, this value of a key asks for nothing.
_HEADER = """\
# A resolved config: every key, with its value in this run. Train from it as it is, or from an edited copy.
# To take the architecture from another `model.hf`, give that as an override, or delete the architecture's keys.
"""
_RECIPE_HEADER = """\
# A resolved recipe: each stage has every key, and takes none from the stage before. Train from it as it is, or edit it.
"""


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
    if config.kernels.adam != "torch" and not config.optimizer.uses_adamw:
        raise Refusal(
            f"{stack.origin('kernels.adam')}: kernels.adam={config.kernels.adam} has no effect with "
            f"optimizer.name={config.optimizer.name}; remove it"
        )
    if (asked := config.kernels.linear_attention) != "auto" and not gated_deltas(config.model.spec):
        raise Refusal(
            f"{stack.origin('kernels.linear_attention')}: kernels.linear_attention={asked} has no effect, since this "
            f"{config.model.model_type} has no linear attention; remove it"
        )
    for name, problem in config.moe.problems(config.model, frozen=bool(config.lora.rank)):
        raise Refusal(f"{stack.origin(f'moe.{name}')}: moe.{name}={getattr(config.moe, name)} {problem}; remove it")
    for name, problem in config.optimizer.problems(config.model.spec, config.lora.adapters, config.data.seq_len):
        raise Refusal(f"{stack.origin(f'optimizer.{name}') or stack.origin('optimizer.name')}: {problem}")
    _reset_idle_keys(config, stack)
    return config


def _stages_in(path: str) -> list[Location]:
    with suppress(Refusal):  # A wrong address is refused below, with its key.
        return saved_stages(locate(path))
    return []


def _reset_idle_keys(config: Config, stack: Stack) -> None:
    """A key without effect is a mistake, unless a later layer switched it off: then it goes back to its default."""
    for switch, is_off, names in _SWITCHES:
        section_name, _, switch_name = switch.partition(".")
        section = getattr(config, section_name)
        if not is_off(state := getattr(section, switch_name)):
            continue
        for name in names:
            key, value = f"{section_name}.{name}", getattr(section, name)
            default = type(section).model_fields[name].get_default(call_default_factory=True)
            if value not in (default, _ALSO_OFF.get(key, default)) and stack.setter(key) >= stack.setter(switch):
                raise Refusal(
                    f"{stack.origin(key)}: {key}={shown(value)} has no effect with {switch}={shown(state)}; "
                    f"remove it, or change {switch}"
                )
            setattr(section, name, default)
