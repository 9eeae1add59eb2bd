"""A plugin's key may be a set. Pydantic dumps it in hash order, which differs between ranks and between starts."""

import json
from typing import Any

from pydantic import BaseModel


def with_sorted_sets(dumped: Any, value: Any) -> Any:
    """`dumped` is the dump of `value`, which tells the lists that were sets from the others."""
    match value, dumped:
        case set() | frozenset(), list():
            return sorted(dumped, key=json.dumps)
        case BaseModel(), dict():
            return {name: with_sorted_sets(item, getattr(value, name, None)) for name, item in dumped.items()}
        case dict(), dict() if len(value) == len(dumped):
            return dict(zip(dumped, map(with_sorted_sets, dumped.values(), value.values()), strict=True))
        case list() | tuple(), list() if len(value) == len(dumped):
            return list(map(with_sorted_sets, dumped, value))
    return dumped
