"""Lists the keys of the schema and what each accepts, and quotes keys and values for messages."""

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from ...models.settings import Settings
from ...parallel_state.paths import without_password
from .schema import Config
from .yaml_reader import Plain

LISTS = (list, set, frozenset, Sequence)
# The keys that hold paths, and the words that are not paths there.
PATH_KEYS = {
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
    "eval.task_dir": (),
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
        elif kind in (*LISTS, tuple):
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
    elif isinstance(value, str) and key in PATH_KEYS and key != "slurm.container":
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
