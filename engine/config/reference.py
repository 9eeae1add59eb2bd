"""The key reference of `docs/config.md`. `python -m ithaca.engine.config.reference docs/config.md` rewrites it."""

import json
import sys
from pathlib import Path
from types import NoneType

from pydantic.fields import FieldInfo

from .keys import Accepts, all_keys

MARKER = "<!-- Generated from the schema by `python -m ithaca.engine.config.reference docs/config.md`. -->\n"
_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "boolean", dict: "mapping"}


def reference() -> str:
    """Returns a Markdown table for each section."""
    lines = []
    for key, info in all_keys():
        section, _, name = key.partition(".")
        if name:
            meaning = " ".join((info.description or "").split()).replace("|", "\\|")
            lines.append(f"| `{name}` | {_values(Accepts.of(info.annotation))} | {_default(info)} | {meaning} |")
        else:
            inner = Accepts.of(info.annotation).section
            assert inner
            lines += ["", f"### `{section}`", "", inner.__doc__]
            lines += ["", "| Key | Values | Default | Meaning |", "|---|---|---|---|"] * bool(inner.accepted_fields())
    return MARKER + "\n".join(lines) + "\n"


def _values(accepts: Accepts) -> str:
    values = [name for kind, name in _TYPE_NAMES.items() if kind in accepts.types]
    values += [f"`{word}`" for word in accepts.words]
    values += ["section"] * bool(accepts.section) + ["list"] * bool(accepts.items)
    return ", ".join(values + ["null"] * (NoneType in accepts.types))


def _default(info: FieldInfo) -> str:
    if info.default_factory:
        return "see below"
    if info.is_required():
        return "required"
    return f"`{info.default if isinstance(info.default, str) else json.dumps(info.default)}`"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text("utf-8").partition(MARKER)[0] + reference(), "utf-8")
