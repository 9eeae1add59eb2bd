"""What changed between two configs, and whether one is still that of the run that a folder holds."""

import json
from typing import Any

from ...models.hub import unpinned
from ...models.settings import Settings
from ...parallel_state.errors import Refusal
from .keys import all_keys
from .schema import Config

# The loader derives the first two from where a key was written. The others only start a job, and a checkpoint of
# format 1 may hold secrets in them.
_PASSED_OVER = {"model.override", "model.inherit", "slurm.environment", "slurm.environment_file", "slurm.directives"}
_ONCE_IN_STEPS = ("train.tokens", "optimizer.warmup_tokens")  # A checkpoint of format 1 has only their twins.
# A requeued job may differ in these, since they say where and how it runs.
_PLACEMENT = ("parallel.", "memory.", "kernels.", "slurm.", "run.", "data.balance", "checkpoint.background")
_PLACEMENT += ("checkpoint.dir",)
_PLACEMENT += ("train.micro_batch", "train.dtype", "train.device", "train.compile", "train.deterministic")


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[tuple[str, Any, Any]]:
    """Returns `(dotted key, old value, new value)` for two `model_dump(mode="json")`s.

    A list is one value, and so is a section that is null on one side. A key that one side lacks is null there,
    but one that only `new` has, at its default, is no change: an earlier release did not know it.
    """
    found = []
    for name in new | old:
        key, before, after = prefix + name, old.get(name), new.get(name)
        if (
            key in _PASSED_OVER
            or (key == "lora.targets" and not new.get("rank"))
            or (name not in old and (after == _default(key) or key in _ONCE_IN_STEPS))
        ):
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            found += differences(before, after, f"{key}.")
        elif before != after:
            found.append((key, before, after))
    return found


def _default(key: str) -> Any:
    field = dict(all_keys()).get(key)
    default = field and field.get_default(call_default_factory=True)
    return default.model_dump(mode="json") if isinstance(default, Settings) else default


def changed_line(key: str, old: Any, new: Any) -> str:
    return f"changed: {key}: {json.dumps(old)} -> {json.dumps(new)}"


def changed_keys(config: Config, stored: dict[str, Any]) -> list[str]:
    return [
        key
        for key, old, new in differences(stored, config.model_dump(mode="json"))
        if not key.startswith(_PLACEMENT) and old != unpinned(str(new))
        if (key, old) != ("checkpoint.every_minutes", None) and (key, new) != ("checkpoint.rollback_to", None)
    ]


def check_same_file(config: Config, stored: dict[str, Any]) -> None:
    """Files of one name share their default folder. Whoever names the folder means it."""
    old, new = stored.get("run", {}).get("named_after"), config.run.named_after
    if old and new and old != new and (keys := changed_keys(config, stored)):
        raise Refusal(
            f"{config.run.dir} holds the run of {old}, and {new} differs from it in {', '.join(keys)}. "
            f"Give it a run.dir of its own, or, if that run is meant, give run.dir={config.run.dir}."
        )
