"""The keys in which configs differ."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .columns import ABSENT, Rows

# These only name or place a run, or are derived from where a key was written.
_NOISE = {"run.dir", "run.named_after", "run.stage", "checkpoint.dir", "eval.dir", "log.wandb.name", "slurm.name"}
_NOISE |= {"model.override", "model.inherit"}
_NOISE |= {"slurm.environment", "slurm.environment_file", "slurm.directives"}  # Format 1 may hold secrets in these.
_SOURCES = ("data.train", "data.valid")


def differing_keys(configs: list[dict[str, Any]]) -> Rows:
    """Returns each such key with every run's value. A run whose config is unknown has no say."""
    flat = [dict(_flattened(config)) for config in configs]
    keys = list(dict.fromkeys(key for values in flat for key in values))
    sections = list(dict.fromkeys(map(_section, keys)))
    rows = {}
    for key in sorted(keys, key=lambda key: sections.index(_section(key))):
        known = [values for values in flat if values]
        first, *others = (values[key] for values in known if key in values)
        # A run from a release before the key existed behaved as with its default.
        is_lacking = any(key not in values for values in known) and first is not None
        if any(other != first for other in others) or (is_lacking and first != _default(key)):
            rows[key] = [_text(values[key]) if key in values else ABSENT for values in flat]
    return rows


def _section(key: str) -> str:
    return key.partition(".")[0]


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """A list of sections is taken apart too, so that one changed weight of a blend is one short row."""
    if key in _NOISE:
        return
    if key in _SOURCES and value:
        value = [each if isinstance(each, dict) else {"path": each} for each in _listed(value)]
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flattened(item, f"{key}[{index}]")
    else:
        yield key, _typed(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _typed(value: Any) -> Any:
    """`1e-3` and `0.001` are one value."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{", '"')):
        with suppress(ValueError):
            return json.loads(value.lower(), parse_constant=str)
    return value


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return value if isinstance(value, str) and value else json.dumps(value)


def _default(key: str) -> Any:
    """Only Ithaca's own fields are asked, since listing all keys would load the installed plugins."""
    from ...engine.config.schema import Config  # Runs that have the same keys need not wait for this import.

    section, field = Config, None
    for name in key.split("."):
        field = getattr(section, "model_fields", {}).get(name)
        section = field and field.annotation
    default = field and field.get_default(call_default_factory=True)
    return list(default) if isinstance(default, tuple) else default
