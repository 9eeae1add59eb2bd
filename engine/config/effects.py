"""Refuses keys that would have no effect beside the others, since no setting may be ignored silently."""

from collections.abc import Callable
from typing import Any

from ...models.mixers.gated_delta import gated_deltas
from ...parallel_state.errors import Refusal
from ..optim.schedules import SCHEDULES, WarmupStableDecay
from .keys import shown
from .layers import Stack
from .schema import Config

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


def check_effects(config: Config, stack: Stack) -> None:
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
