"""YAML to dicts, lists and text, within limits. What a scalar means is left to the key that it is given for."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import yaml

from ...parallel_state.errors import Refusal

MAX_DEPTH = 20
MAX_VALUES = 500_000  # Aliases are expanded, and a long text counts once more for every 64 characters.

_TAG = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {None, *(_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Plain(str):
    """An unquoted scalar as it was typed: `2024` is a number for `train.seed` and a name for `run.dir`."""

    line = 0


def read_yaml(text: str, origin: str) -> Any:
    """Returns the one document in `text`, or None if there is none. `origin` is what a refusal names."""
    text = _indent_with_spaces(text, origin)
    private = "environment" in text + origin  # Any part of the text may be a secret of slurm.environment.
    try:
        documents = _Builder(yaml.parse(text, Loader=_PARSER), origin, private).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        content = "" if private else "".join(text.split("\n")[line : line + 1])
        hint = f"; the line reads {content[:80]!r}" if content else ""
        if "alias" in str(error.context):
            hint += "; put quotes around text that begins with *"
        if "\xa0" in text:
            hint += "; the text has no-break spaces, as from a web page: replace them with plain ones"
        raise Refusal(f"{origin}, line {line + 1}: not valid YAML: {error.problem}{began}{hint}") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise Refusal(f"{origin}: not YAML text: {str(error).splitlines()[0]}") from error
    if len(documents) > 1:
        raise Refusal(f"{origin} holds {len(documents)} YAML documents; remove the `---` between them")
    return documents[0] if documents else None


def _indent_with_spaces(text: str, origin: str) -> str:
    """YAML forbids tabs as indentation, but their meaning is clear unless other lines use spaces."""
    tabbed = re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)
    if tabbed and re.search(r"^ [ \t]*[^\s#]", text, re.MULTILINE):
        line = text.count("\n", 0, tabbed.start()) + 1
        raise Refusal(f"{origin}, line {line}: tabs and spaces are mixed as indentation; use spaces only")
    return re.sub(r"^[ \t]+", lambda indent: indent[0].replace("\t", "    "), text, flags=re.MULTILINE)


class _Builder:
    """Builds values from the parser's events. PyYAML's composer would build all of a tree before a limit acted."""

    def __init__(self, events: Iterator[Any], origin: str, private: bool) -> None:
        self.events, self.origin, self.private = events, origin, private
        self.anchors: dict[str, Any] = {}
        self.size = 0

    def documents(self) -> list[Any]:
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        return [value for _ in starts if (value := self.value(next(self.events), 0)) is not None]

    def refusal(self, event: Any, problem: str) -> Refusal:
        return Refusal(f"{self.origin}, line {event.start_mark.line + 1}: {problem}")

    def counted(self, event: Any, value: Any, depth: int) -> Any:
        """Returns `value` if it stays within the limits. What an alias stands for counts again at each use."""
        self.size += 1 + (len(value) // 64 if isinstance(value, str) else 0)
        if depth > MAX_DEPTH:
            raise self.refusal(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.size > MAX_VALUES:
            raise self.refusal(event, f"more than the limit of {MAX_VALUES:,} values, with aliases expanded")
        if isinstance(value, list | dict):
            for inner in value if isinstance(value, list) else [*value, *value.values()]:
                self.counted(event, inner, depth + 1)
        return value

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                name = "..." if self.private else event.anchor
                raise self.refusal(event, f"the alias *{name} follows no complete anchor; if text, quote it")
            return self.counted(event, self.anchors[event.anchor], depth)
        if event.tag not in _HARMLESS_TAGS:
            tag = "!..." if self.private else event.tag.replace(_TAG, "!!")
            raise self.refusal(event, f"the tag {tag!r} is not allowed; write a plain value, or quote it")
        value = self.counted(event, _scalar(event) if isinstance(event, yaml.ScalarEvent) else None, depth)
        if isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self.until(yaml.SequenceEndEvent)]
        elif isinstance(event, yaml.MappingStartEvent):
            value = self.mapping(depth + 1)
        self.anchors[event.anchor] = value
        return value

    def until(self, end: type) -> Iterator[Any]:
        return takewhile(lambda event: not isinstance(event, end), self.events)

    def mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self.until(yaml.MappingEndEvent):
            name = self.value(event, depth)
            if not isinstance(name, str):
                raise self.refusal(event, "a key must be a name")
            key = Plain(name)
            key.line = event.start_mark.line + 1
            if key in own:
                first: Any = next(other for other in own if other == key)
                raise self.refusal(event, f"duplicate key {key!r}, first given on line {first.line}; keep one")
            own[key] = value = self.value(next(self.events), depth)
            if key == "<<" and not all(isinstance(base, dict) for base in _listed(value)):
                raise self.refusal(event, "`<<` merges mappings only")
        for base in _listed(own.pop("<<", [])):
            own |= {key: value for key, value in base.items() if key not in own}
        return own


def _scalar(event: Any) -> str | None:
    if event.style or event.tag == _TAG + "str":
        return event.value
    return None if event.value in ("", "~", "null", "Null", "NULL") else Plain(event.value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
