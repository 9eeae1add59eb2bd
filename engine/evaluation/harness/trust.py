"""Finds the code that a task would run. A config may name only tasks that run none but the harness's own."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval.api.metrics  # It registers the metrics.
import yaml
from lm_eval.api.registry import metric_registry

from ....parallel_state.errors import Refusal

VARIABLE = "ITHACA_TRUSTED_TASKS"
INSTALLED = Path(lm_eval.__file__).resolve().with_name("tasks")
FORMATS = ("json", "csv", "parquet", "arrow", "text")  # Another reader of `datasets` unpickles its files.
_GROUP_KEYS = {"group", "group_alias", "task", "task_alias", "tag", "aggregate_metric_list", "num_fewshot", "metadata"}


class _Function(str):
    """It stands for a `!function`, which is not imported."""


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!function", lambda loader, node: _Function(node.value))


def check_trusted(name: str, files: list[Path]) -> None:
    """`files` define the task or group `name`, and all of its members."""
    if name not in map(str.strip, os.environ.get(VARIABLE, "").split(",")) and (code := next(_code_in(files), None)):
        raise Refusal(
            f"eval.tasks has {name}, and {code}. A config cannot cause code to run. If you trust it, put "
            f"{VARIABLE}={name} before the command."
        )


def is_installed(file: Path) -> bool:
    return file.resolve().is_relative_to(INSTALLED)


def _code_in(files: list[Path]) -> Iterator[str]:
    """The harness's own functions count as code once a local file chooses what they get: some evaluate their data."""
    has_local, has_installed = not all(map(is_installed, files)), any(map(is_installed, files))
    for file in files:
        for path, definition in _with_includes(file, set()):
            pairs = list(_pairs(definition))
            if any(key == "unsafe_code" and value is not False for key, value in pairs):
                yield f"{path} runs code that the model writes"
            if not is_installed(file) or (has_local and "group" in definition):
                yield from (f"{path} {code}" for key, value in pairs if (code := _code(key, value)))
            if has_installed and not is_installed(file):
                changed = _overrides(definition) if _is_group(file) else ()
                yield from (f"{path} sets {key} for tasks that have code" for key in changed)


def _code(key: Any, value: Any) -> str | None:
    if isinstance(value, _Function):
        return f"has `!function {value}`"
    if key in ("class", "use_prompt", "hf_evaluate") and value:
        return f"has `{key}`, which loads code"
    if key == "dataset_path" and value and value not in FORMATS and "/" not in str(value):
        return f"has dataset_path {value!r}, which is not one of {', '.join(FORMATS)}, a path or a hub id"
    if key == "metric_list" and isinstance(value, list):
        names = (str(each.get("metric")) for each in value if isinstance(each, dict))
        if unknown := [name for name in names if name not in metric_registry]:
            return f"has the metric {unknown[0]!r}, which the harness lacks and would fetch as code"
    return None


def _is_group(file: Path) -> bool:
    return any("group" in definition for _, definition in _with_includes(file, set()))


def _overrides(group: dict[str, Any]) -> Iterator[str]:
    """Yields the keys with which a group changes its members."""
    metadata, members = group.get("metadata"), group.get("task")
    yield from group.keys() - _GROUP_KEYS
    yield from metadata.keys() - {"version"} if isinstance(metadata, dict) else ()
    for member in members if isinstance(members, list) else ():
        yield from _overrides(member) if isinstance(member, dict) else ()


def _with_includes(file: Path, seen: set[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    if (file := file.expanduser().resolve()) not in seen:
        seen.add(file)
        definition = yaml.load(file.read_bytes(), _Loader)
        yield file, definition
        included = definition.get("include", [])
        for name in included if isinstance(included, list) else [included]:
            yield from _with_includes(file.parent / name, seen)


def _pairs(value: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yields every value at any depth, with its key. A key is also yielded as a value, since it can have a tag."""
    yield key, value
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from [(None, inner_key), *_pairs(inner, inner_key)]
    elif isinstance(value, list | tuple | set):
        for inner in value:
            yield from _pairs(inner)
