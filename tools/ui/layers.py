"""Reads a run's statistics by layer, and thins them to a heat map that keeps every outlier and skipped step."""

import math
import os
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...engine.watch.breakdown import LAYERS, TRAIN_LOSS, describe, in_order, split_key
from ...engine.watch.metrics_file import parse_row, with_not_finite
from .curves import Follower

BUCKETS = 160  # Ordinary rows share so many columns, and skipped ones as many again.
EXPERT_LOAD = "experts/load/"  # Every row has these. Only the rows that have other statistics are kept.
_SIGNS = tuple(f'"{prefix}'.encode() for prefix in (LAYERS, TRAIN_LOSS))


class _Row(NamedTuple):
    step: int
    skipped: bool
    is_finite: bool
    keys: tuple[str, ...]  # Rows with the same keys share one tuple.
    values: np.ndarray


class Layers(Follower):
    def heat_map(self, statistic: str, first: float, last: float, offset: int = 0) -> dict[str, Any]:
        """Returns one statistic, or the first if the run lacks that one. `offset` is added to every step."""
        with self._lock:
            rows = [row._replace(step=row.step + offset) for row in self._rows if first <= row.step + offset <= last]
            known = list(self._keys)
        statistics = list(dict.fromkeys(pair[0] for keys in known for key in keys if (pair := split_key(key))))
        if not statistics:
            return {"statistics": []}
        statistic = statistic if statistic in statistics else statistics[0]
        places, values, given = _matrix(rows, known, statistic)
        columns = _columns(rows)
        faulty = next((row for row in reversed(rows) if not row.is_finite), None)
        return {
            "statistics": statistics,
            "statistic": statistic,
            "places": places,
            "steps": [[rows[column[0]].step, rows[column[-1]].step] for column in columns],
            "skipped": [any(rows[index].skipped for index in column) for column in columns],
            "values": _cells(values, given, columns),
            "not_finite": faulty and [faulty.step, describe(np.array(faulty.keys)[~np.isfinite(faulty.values)])],
        }

    def _clear(self) -> None:
        self._rows: list[_Row] = []
        self._keys: dict[tuple[str, ...], tuple[str, ...]] = {}

    def _add(self, fd: int, cuts: list[int]) -> None:
        for start, end in pairwise(cuts):
            block = os.pread(fd, end - start, start)
            for line in block.splitlines() if any(sign in block for sign in _SIGNS) else ():
                if (_SIGNS[0] in line or _SIGNS[1] in line) and (row := parse_row(line)):
                    self._add_row(with_not_finite(row))

    def _add_row(self, row: dict[str, Any]) -> None:
        row = {key.replace(EXPERT_LOAD, f"{LAYERS}expert_load/"): value for key, value in row.items()}
        keys = tuple(key for key in row if key.startswith((LAYERS, TRAIN_LOSS)))
        try:
            values = np.fromiter(map(row.get, keys), np.float64, len(keys))  # A null becomes NaN.
        except (TypeError, ValueError, OverflowError):
            return
        keys = self._keys.setdefault(keys, keys)
        self._rows.append(_Row(row["step"], bool(row.get("skipped")), bool(np.isfinite(values).all()), keys, values))


def _matrix(rows: list[_Row], known: list[tuple[str, ...]], statistic: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Returns the places, the values by row and place, and which of those the rows have."""
    found = {
        id(keys): {pair[1]: at for at, key in enumerate(keys) if (pair := split_key(key)) and pair[0] == statistic}
        for keys in known
    }
    places = in_order({place for each in found.values() for place in each})
    indices = {kind: np.array([each.get(place, -1) for place in places]) for kind, each in found.items()}
    values, given = np.zeros((len(rows), len(places))), np.zeros((len(rows), len(places)), bool)
    for number, row in enumerate(rows):
        if found[id(row.keys)]:
            values[number], given[number] = row.values[indices[id(row.keys)]], indices[id(row.keys)] >= 0
    return places, values, given


def _columns(rows: list[_Row]) -> list[np.ndarray]:
    """Groups the rows. One that was skipped or is not finite stays alone, unless there are too many of those."""
    unusual = np.array([row.skipped or not row.is_finite for row in rows], bool)
    groups = [np.flatnonzero(unusual), np.flatnonzero(~unusual)]
    columns = [column for group in groups if len(group) for column in np.array_split(group, min(BUCKETS, len(group)))]
    return sorted(columns, key=lambda column: column[0])


def _cells(values: np.ndarray, given: np.ndarray, columns: list[np.ndarray]) -> list[list[float | str | None]]:
    """A cell shows the value that is the largest factor away from its place's median, so a dead layer shows too."""
    if not columns:
        return []
    logs = np.ma.masked_array(np.log(np.maximum(np.abs(values), 1e-300)), ~(given & np.isfinite(values)))
    distance = np.where(given, np.ma.abs(logs - np.ma.median(logs, axis=0)).filled(np.inf), -1)
    places = np.arange(values.shape[1])
    picked = (column[distance[column].argmax(0)] for column in columns)
    return [list(map(_cell, values[rows, places].tolist(), given[rows, places])) for rows in picked]


def _cell(value: float, is_given: bool) -> float | str | None:
    """JSON has no number that is not finite, so those are spelled out."""
    return None if not is_given else float(f"{value:.4g}") if math.isfinite(value) else str(value)
