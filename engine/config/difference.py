"""What changed between two configs."""

import json
from typing import Any

from ...models.settings import Settings
from .keys import all_keys

# The loader derives the first two from where a key was written. The others only start a job, and a checkpoint of
# format 1 may hold secrets in them.
_PASSED_OVER = {"model.override", "model.inherit", "slurm.environment", "slurm.environment_file", "slurm.directives"}


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[tuple[str, Any, Any]]:
    """`(dotted key, old value, new value)` for two `model_dump(mode="json")`s.

    A list is one value, and so is a section that is null on one side. A key that one side lacks is null there,
    but one that only `new` has, at its default, is no change: an earlier release did not know it.
    """
    found = []
    for name in new | old:
        key, before, after = prefix + name, old.get(name), new.get(name)
        if key in _PASSED_OVER or (name not in old and after == _default(key)):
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
