"""The metrics that only some rows have: `layers/<statistic>/<place>` and `train_loss/<source>`."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import Any

LAYERS, TRAIN_LOSS = "layers/", "train_loss/"


def split_key(key: str) -> tuple[str, str] | None:
    """Returns the statistic and its place, which is a layer, `embedding`, `head` or a source."""
    statistic, _, place = key.removeprefix(LAYERS).partition("/")
    return (statistic, place) if key.startswith((LAYERS, TRAIN_LOSS)) and place else None


def in_order(places: Iterable[str]) -> list[str]:
    """Sorts the places as the forward pass meets them."""
    return sorted(places, key=lambda place: (place != "embedding", not place.isdecimal(), place.zfill(9)))


def not_finite(row: dict[str, Any]) -> dict[str, str]:
    """Returns those of these metrics that are `nan`, `inf` or `-inf`."""
    return {
        key: str(value)
        for key, value in row.items()
        if isinstance(value, float) and not math.isfinite(value) and split_key(key)
    }


def describe(keys: Iterable[str]) -> str:
    """Names hundreds of keys in one line, as in `activation_max, grad_norm at 37-99, head`."""
    places: dict[str, list[str]] = {}
    for statistic, place in filter(None, map(split_key, keys)):
        places.setdefault(statistic, []).append(place)
    statistics: dict[str, list[str]] = {}
    for statistic, each in places.items():
        statistics.setdefault(_as_ranges(in_order(each)), []).append(statistic)
    return "; ".join(f"{', '.join(names)} at {ranges}" for ranges, names in statistics.items())


def _as_ranges(places: list[str]) -> str:
    # Consecutive layers have the same difference between their number and their position.
    runs = groupby(enumerate(places), lambda pair: int(pair[1]) - pair[0] if pair[1].isdecimal() else pair[1])
    spans = ([place for _, place in run] for _, run in runs)
    return ", ".join(span[0] if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
