"""Reads each value as its key's type wants it, and refuses unknown keys."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import cycle
from pathlib import Path
from types import NoneType
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from ...models.settings import Settings
from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path
from .keys import LISTS, PATH_KEYS, Accepts, at_line, shown
from .numbers import Length
from .other_trainers import about_key
from .slurm import checked_variables
from .unknown_keys import advice
from .yaml_reader import Plain

_NUMBER = re.compile(r"(?=.{1,100}$)[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SPELLINGS = {"bfloat16": "bf16", "float32": "fp32", "gpu": "cuda"}
_LENGTHS = {"max_position_embeddings", "original_max_position_embeddings", "sliding_window"}


def typed(value: Any, annotation: Any, key: str, origin: str) -> Any:
    """Reads the scalars in `value` as `annotation` wants them, and refuses unknown keys. The schema checks the rest."""
    if key == "slurm.environment":
        try:
            return None if value is None else checked_variables(value)
        except ValueError as error:
            raise Refusal(f"{origin}: {key}: {error}") from None
    accepts = Accepts.of(annotation)
    if accepts.items and isinstance(value, list | tuple | set):
        return [typed(item, kind, key, origin) for item, kind in zip(value, cycle(accepts.items))]
    if get_origin(annotation) in LISTS and not isinstance(value, bool | float):  # One item needs no brackets.
        return [] if value is None else [typed(value, accepts.items[0], key, origin)]
    if isinstance(value, Mapping):
        if key == "train.batch_schedule":  # Its keys are numbers too.
            if joined := [name for name in value if ":" in str(name)]:
                raise Refusal(f"{origin}: {key} has {shown(joined[0])}; write it with a space after the colon")
            value = {typed(name, int, key, origin): entry for name, entry in value.items()}
        if accepts.entry is not None:
            return {str(name): typed(entry, accepts.entry, f"{key}.{name}", origin) for name, entry in value.items()}
        if not accepts.section:
            raise Refusal(f"{origin}: {key} takes a value and has no keys of its own, so it cannot be {shown(value)}")
        return typed_section(value, accepts.section, key, origin)
    if accepts.types == {dict} and value is not None:
        raise Refusal(f"{origin}: {key} takes `NAME: value` pairs, not {shown(value)}")
    if isinstance(value, bool) and bool not in accepts.types and accepts.types & {int, float}:
        raise Refusal(f"{origin}: {key} must be a number, not {shown(value)}")
    if (key in PATH_KEYS or Path in accepts.types) and isinstance(value, str | os.PathLike):
        return _path(os.fspath(value), key, origin, NoneType in accepts.types)
    if isinstance(value, str):
        return _scalar(value, accepts, key)
    is_name = str in accepts.types and type(value) in {int, float} - accepts.types  # An example is run.dir=2024.
    return str(value) if is_name else value


def typed_section(values: Mapping[Any, Any], section: type[Settings], key: str, origin: str) -> dict[str, Any]:
    result, fields = {}, section.accepted_fields()
    for name, value in values.items():
        where = at_line(origin, name)
        if name == "type" and key == "model.rope_scaling" and values.get("rope_type", value) == value:
            name = "rope_type"
        dotted = f"{key}.{name}" if key else str(name)
        if name not in fields:
            try:
                section.check_names(values)  # The key may be that of a plugin that is missing.
            except ValueError as error:
                answer = about_key(dotted) if key == "loss" else None  # There, the key is the name.
                raise Refusal(f"{where}: {key}: {error}" + f" ({answer})" * bool(answer)) from None
            raise Refusal(f"{where}: unknown key {shown(dotted)}; {advice(dotted, section, value)}")
        result[name] = typed(value, fields[name].annotation, dotted, where)
    return result


def _path(text: str, key: str, origin: str, optional: bool) -> str | None:
    if not text.strip() or re.search("[\0\ud800-\udfff]", text):
        raise Refusal(f"{origin}: {key}={shown(text)} is not a path; give one in UTF-8, or remove the key")
    if optional and isinstance(text, Plain) and text.lower() == "none":
        return None
    if key not in PATH_KEYS:  # It is a plugin's, which `paths_among` does not know.
        return local_path(str(text), f"{origin}: {key}")
    if text.lower() in PATH_KEYS[key] and not os.path.exists(text):
        return text.lower()
    return str(os.path.expanduser(text))


def _scalar(text: str, accepts: Accepts, key: str) -> Any:
    word, words = text.lower(), {str(each).lower(): each for each in accepts.words}
    for spelling in word, _SPELLINGS.get(word):
        if spelling in words:
            return words[spelling]
    if isinstance(text, Plain) and word == "none" and NoneType in accepts.types:
        return None
    if str in accepts.types:
        return _unless_text(text, accepts.types) if isinstance(text, Plain) else text
    if word in _BOOLEANS and (bool in accepts.types or accepts.section):
        return _BOOLEANS[word]
    if accepts.types & {int, float} and _NUMBER.fullmatch(text):
        number = Decimal(text)
        return int(number) if number == number.to_integral_value() and abs(number) < 2**64 else float(number)
    if key.rpartition(".")[2] in _LENGTHS:
        with suppress(ValidationError):
            return TypeAdapter(Length).validate_python(str(text))
    return str(text)


def needs_quotes(text: str) -> bool:
    """Tells whether some key would take `text` for something else, although YAML itself might not."""
    return text.lower() in ("none", "true", "false") or bool(_NUMBER.fullmatch(text))


def _unless_text(text: str, types: set[type]) -> Any:
    """Where text would do too, only `true`, `false` and numbers are taken for something else."""
    if bool in types and text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in int, float:
        with suppress(ValueError):
            if kind in types and _NUMBER.fullmatch(text):
                return kind(text)
    return str(text)
