"""From a file or preset and its overrides to a checked `Config`, and back to YAML."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ...models.mixers.gated_delta import gated_deltas
from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path
from ..optim.schedules import SCHEDULES, WarmupStableDecay
from .data import Source
from .keys import local_paths, needs_quotes, shown
from .layers import Stack, find, preset_names
from .messages import explain
from .precedence import precedence
from .schema import TWINS, Config

__all__ = ["config_from_dict", "dump_config", "load_config", "preset_names"]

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


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Loads a YAML file or a preset, and applies overrides such as `optimizer.lr=3e-4`."""
    path = find(str(source), Path())
    stack = Stack()
    stack.add_data({"run": {"dir": f"runs/{path.stem}"}}, "the default", Path())
    stack.add_file(path)
    stack.add_overrides([overrides] if isinstance(overrides, str) else overrides)
    config = _checked(stack, str(source))
    if stack.setter("run.dir") == 0:  # It is the default, which other files of this name share.
        config.run.named_after = os.path.relpath(path.resolve()) if path == Path(source).expanduser() else path.stem
    elif stack.setter("run.dir") > stack.setter("run.named_after"):
        config.run.named_after = None
    return config


def config_from_dict(data: dict[str, Any]) -> Config:
    """Returns the config in a dict shaped like the YAML, with the same checks. `data` is left unchanged."""
    stack = Stack()
    stack.add_data(data, "the config", Path())
    return _checked(stack, "the config")


def dump_config(config: Config) -> str:
    """Returns YAML that loads to the same run with no other file and no network."""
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
    return _HEADER + yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = text.isprintable() and not needs_quotes(text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _checked(stack: Stack, name: str) -> Config:
    values = stack.merged()
    for key, path in local_paths(values):
        local_path(path, f"{stack.origin(key)}: {key}")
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
