"""Pydantic's errors as plain sentences that say where each value came from."""

import re
from typing import Any

from pydantic import ValidationError

from .keys import all_keys, shown
from .layers import Stack
from .other_trainers import about_value

MAX_PROBLEMS = 10

_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "`key: value` pairs",
    "enum": "{expected}",
    "model": "a section of keys",
    "literal": "{expected}",
    "greater_than": "greater than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "too_long": "a list of {max_length} entries",
}


def explain(error: ValidationError, values: dict[str, Any], stack: Stack, config_name: str) -> str:
    """Returns one line for each key at fault."""
    by_key: dict[str, list[Any]] = {}
    missing = []
    for problem in error.errors(include_url=False):
        key = _key(problem["loc"], values)
        if problem["type"] == "missing" and key in ("", "model"):
            missing.append(".".join(map(str, problem["loc"])))
        else:
            by_key.setdefault(key, []).append(problem)
    lines = [
        _line(key, problems, stack, config_name) + _about_its_value(key, problems[0])
        for key, problems in list(by_key.items())[:MAX_PROBLEMS]
    ]
    if missing:
        lines.append(
            f"{config_name}: {', '.join(missing)} must be given; "
            "spell the architecture out, set model.hf, or extend a preset"
        )
    if len(by_key) > MAX_PROBLEMS:
        lines.append(f"and {len(by_key) - MAX_PROBLEMS} more")
    return "\n".join(lines)


def _key(location: tuple[Any, ...], value: Any) -> str:
    """Returns the part of a location that is in the data. The rest names a member of a union, or what is missing."""
    key = ""
    for part in location:
        if isinstance(value, dict) and part in value:
            key += f".{part}"
        elif isinstance(value, list) and isinstance(part, int) and part < len(value):
            key += f"[{part}]"
        else:
            break
        value = value[part]  # pyright: ignore[reportArgumentType, reportCallIssue]
    return key.lstrip(".")


def _line(key: str, problems: list[Any], stack: Stack, config_name: str) -> str:
    origin = stack.origin(key.partition("[")[0]) or config_name
    first = problems[0]
    if first["type"] == "missing":
        lacking = ", ".join(str(problem["loc"][-1]) for problem in problems)
        advice = "needs two entries" if isinstance(first["loc"][-1], int) else f"needs {lacking}"
        return f"{origin}: {key}={shown(first['input'])} {advice}"
    if reasons := [str(problem["ctx"]["error"]) for problem in problems if problem["type"] == "value_error"]:
        # A rule across keys: the one that was set last is the likeliest to be the mistake.
        words = set(re.findall(r"[\w.]+", reasons[0]))
        named = [name for name, _ in all_keys() if name.removeprefix(f"{key}.") in words]
        origin = stack.origin(max(named, key=stack.setter, default="")) or origin
        return f"{origin}: {key}: {reasons[0]}" if key else f"{origin}: {reasons[0]}"
    expected = " or ".join(dict.fromkeys(map(_expected, problems)))
    return f"{origin}: {key} must be {expected}, not {shown(first['input'])}"


def _about_its_value(key: str, problem: Any) -> str:
    """A registry refuses a name on behalf of its whole section, as in `optimizer: name='lion' is not`."""
    value = problem["input"]
    if named := re.search(r"(\w+)='(.*?)' is not one of", problem["msg"]):
        key, value = f"{key}.{named[1]}", named[2]
    return f" ({answer})" if (answer := about_value(key, value)) else ""


def _expected(problem: Any) -> str:
    kind = problem["type"]
    template = _EXPECTED.get(kind) or _EXPECTED.get(kind.partition("_")[0])
    return template.format(**problem.get("ctx", {})) if template else f"valid ({problem['msg']})"
