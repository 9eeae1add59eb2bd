"""What each key of the schema accepts, and how typed text becomes that."""

import difflib
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from functools import cache
from itertools import cycle
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from ...models.settings import Settings
from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path, without_password
from .numbers import Length
from .other_trainers import about_key
from .schema import Config
from .slurm import checked_variables
from .yaml_reader import Plain

_NUMBER = re.compile(r"(?=.{1,100}$)[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SPELLINGS = {"bfloat16": "bf16", "float32": "fp32", "gpu": "cuda"}
_LIKE_A_TYPO = 0.75  # Names that are less alike than `nmae` and `name` mean different things.
_LISTS = (list, set, frozenset, Sequence)
_LENGTHS = {"max_position_embeddings", "original_max_position_embeddings", "sliding_window"}
# The keys that hold paths, and the words that are not paths there.
_PATHS = {
    "model.hf": (),
    "model.init": ("random", "pretrained"),
    "data.train": (),
    "data.train.path": (),
    "data.valid": (),
    "data.valid.path": (),
    "data.tokenizer": ("bytes",),
    "data.chat.template": (),
    "eval.weights": ("init",),
    "eval.dir": (),
    "checkpoint.dir": (),
    "checkpoint.rollback_to": (),
    "run.dir": (),
    "slurm.hardware": ("auto", "h100", "h200", "a100", "a100-40gb", "rtx4090", "cpu"),
    "slurm.container": (),
    "slurm.mounts": (),
    "slurm.environment_file": (),
}
BUCKET_KEYS = {"model.init", "eval.weights", "data.train", "data.valid", "checkpoint.dir", "checkpoint.rollback_to"}


@dataclass
class Accepts:
    """The alternatives that an annotation allows."""

    types: set[type] = field(default_factory=set)
    words: list[Any] = field(default_factory=list)  # These are the values of a Literal or an Enum.
    section: type[Settings] | None = None
    items: tuple[Any, ...] = ()  # These annotate a list's items, or a tuple's.
    entry: Any = None  # This annotates a dict's values.

    @classmethod
    @cache
    def of(cls, annotation: Any) -> "Accepts":
        accepts = cls()
        accepts._add(annotation)
        return accepts

    def _add(self, annotation: Any) -> None:
        kind: Any = get_origin(annotation) or annotation
        arguments = tuple(each for each in get_args(annotation) if each is not ...) or (Any,)
        if kind is Any:
            self._add(bool | int | float | str | list | dict)
        elif kind in (Annotated, Union, UnionType):
            for alternative in arguments[:1] if kind is Annotated else arguments:
                self._add(alternative)
        elif kind is Literal:
            self.words += arguments
        elif isinstance(kind, type) and issubclass(kind, Enum):
            self.words += [member.value for member in kind]
        elif isinstance(kind, type) and issubclass(kind, Settings):
            self.section = kind
        elif kind in (dict, Mapping):
            self.types, self.entry = self.types | {dict}, arguments[-1]
        elif kind in (*_LISTS, tuple):
            self.items = arguments
        else:
            self.types |= {str, Path} if kind is Path else {kind}


def all_keys(section: type[Settings] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields every dotted key, each section before its own keys."""
    for name, info in section.accepted_fields().items():
        yield prefix + name, info
        if inner := Accepts.of(info.annotation).section:
            yield from all_keys(inner, f"{prefix}{name}.")


def paths_among(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each path among a config's values, with its key. An image is left out, since it may be an address."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from paths_among(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from paths_among(item, key)
    elif isinstance(value, str) and key in _PATHS and key != "slurm.container":
        yield key.removesuffix(".path"), value


def shown(value: Any) -> str:
    """Quotes a value for a message: briefly, and with no control character."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    short = reprlib.Repr()
    short.maxstring = short.maxother = 120
    short.maxlevel = 1 if "'environment':" in repr(value) else 2  # A misplaced slurm.environment may hold secrets.
    return short.repr(without_password(value) if isinstance(value, str) else value)


def at_line(origin: str, name: Any) -> str:
    """Returns `origin` with the line of the key `name`, in place of its section's. An override has no lines."""
    if not isinstance(name, Plain) or origin.startswith("override "):
        return origin
    return re.sub(r"(, line \d+)?$", f", line {name.line}", origin, count=1)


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
    if get_origin(annotation) in _LISTS and not isinstance(value, bool | float):  # One item needs no brackets.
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
    if (key in _PATHS or Path in accepts.types) and isinstance(value, str | os.PathLike):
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
            raise Refusal(f"{where}: unknown key {shown(dotted)}; {_advice(dotted, section, value)}")
        result[name] = typed(value, fields[name].annotation, dotted, where)
    return result


def _path(text: str, key: str, origin: str, optional: bool) -> str | None:
    if not text.strip() or re.search("[\0\ud800-\udfff]", text):
        raise Refusal(f"{origin}: {key}={shown(text)} is not a path; give one in UTF-8, or remove the key")
    if optional and isinstance(text, Plain) and text.lower() == "none":
        return None
    if key not in _PATHS:  # It is a plugin's, which `paths_among` does not know.
        return local_path(str(text), f"{origin}: {key}")
    if text.lower() in _PATHS[key] and not os.path.exists(text):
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


def _advice(key: str, section: type[Settings], value: Any) -> str:
    known = [name for name, _ in all_keys()]
    if key in known:
        return "in a file, write each part of it on a line of its own, indented under the one before"
    parent, _, name = key[-200:].rpartition(".")
    if ":" in name or "=" in name:
        return "write `key: value`, with a space after the colon"
    if answer := about_key(key):
        return answer
    name = name.strip().lower().replace("-", "_")
    siblings = [f"{parent}.{each}" if parent else each for each in section.accepted_fields()]
    if not parent:
        siblings += ["extends", "stages"]

    def likeness(other: str) -> float:
        last = other.rpartition(".")[2]
        shorter, longer = sorted((name, last), key=len)
        is_shortened = other in siblings and len(shorter) > 2 and longer.startswith(shorter)
        return max(difflib.SequenceMatcher(None, name, last).ratio(), _LIKE_A_TYPO * is_shortened)

    # An entry of a list has keys of its own, and no key elsewhere can stand for one of them.
    candidates = siblings + known * (not parent or siblings[0] in known)
    nearest = max(candidates, key=lambda other: likeness(other) + 0.05 * (other in siblings))
    if likeness(nearest) < _LIKE_A_TYPO:
        return f"the keys here are {', '.join(each.rpartition('.')[2] for each in siblings)}"
    if nearest in siblings and isinstance(value, Mapping) and len(value) == 1:
        nearest = inner if (inner := f"{nearest}.{next(iter(value))}") in known else nearest
    return f"did you mean {nearest}?"
