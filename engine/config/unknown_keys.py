"""Says what an unknown key may have meant."""

import difflib
from collections.abc import Mapping
from typing import Any

from ...models.settings import Settings
from .keys import all_keys
from .other_trainers import about_key

_LIKE_A_TYPO = 0.75  # Names that are less alike than `nmae` and `name` mean different things.


def advice(key: str, section: type[Settings], value: Any) -> str:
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
