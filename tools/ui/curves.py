"""Reads a run's metrics as curves, each row only once, and thins them so that no spike is lost."""

import json
import os
import re
import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.json

from ...engine.watch.metrics_file import MAX_ROW_BYTES, check_encoding, parse_row

KEYS = ("loss", "grad_norm", "tokens_per_s", "mfu", "peak_memory_bytes", "valid_loss", "tokens", "step_s")
KEYS += ("experts/load", "experts/worst_rank_share", "experts/dead", "loss/balance", "loss/router_z")
FLAGS = ("restart", "skipped")
BUCKETS = 600  # A chart is about so many pixels wide.
MAX_SOURCES = 64
BLOCK_BYTES = 2**22
THREADS = min(8, len(os.sched_getaffinity(0)))
_BY_SOURCE = (b'"valid_loss/', b'"train_loss/')

Curve = tuple[np.ndarray, np.ndarray]  # It holds steps, and their finite values.
ByKey = dict[str, Curve]

pa.array([0]).to_numpy()  # The first call imports pandas, if it is installed: better now than when a run is opened.


class Follower(ABC):
    """Follows a `metrics.jsonl` as it grows."""

    def __init__(self) -> None:
        self._clear()
        self._end, self._last_bytes, self._lock = 0, b"", threading.Lock()

    def update(self, file: BinaryIO) -> None:
        fd = file.fileno()
        with self._lock:
            if os.pread(fd, len(self._last_bytes), self._end - len(self._last_bytes)) != self._last_bytes:
                self._clear()  # A resume has cut the file back, and it may have grown again.
                self._end = 0
            check_encoding(file)
            end = max(self._end, _end_of_rows(fd))
            last_bytes = os.pread(fd, min(end, 4096), max(0, end - 4096))
            inner = range(self._end + BLOCK_BYTES, end - MAX_ROW_BYTES, BLOCK_BYTES)
            cuts = [self._end, *(at + os.pread(fd, MAX_ROW_BYTES, at).find(b"\n") + 1 for at in inner), end]
            if end > self._end:
                self._add(fd, cuts)
            self._end, self._last_bytes = end, last_bytes

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _add(self, fd: int, cuts: list[int]) -> None:
        """Takes in the new rows, which lie in blocks between the `cuts`."""


class Curves(Follower):
    def _clear(self) -> None:
        self.by_key: ByKey = {}

    def _add(self, fd: int, cuts: list[int]) -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            parts = pool.map(lambda cut: _parse(os.pread(fd, cut[1] - cut[0], cut[0])), pairwise(cuts))
            self.by_key = _joined([self.by_key, *parts])

    def thinned(self, first: float, last: float) -> dict[str, list[list[float]]]:
        """Returns each curve's steps and values, from just before `first` to just after `last`."""
        found, skipped = {}, self.by_key.get("skipped", (np.zeros(0),))[0]
        skipped = skipped[(first <= skipped) & (skipped <= last)]
        skipped = skipped[_extremes(np.ones(len(skipped)))]
        for key, (steps, values) in self.by_key.items():
            start, stop = max(0, int(np.searchsorted(steps, first)) - 1), np.searchsorted(steps, last, "right") + 1
            kept = np.union1d(start + _extremes(values[start:stop]), np.searchsorted(steps[:-1], skipped))
            found[key] = [steps[kept].tolist(), [float(f"{value:.7g}") for value in values[kept].tolist()]]
        return found


def _extremes(values: np.ndarray) -> np.ndarray:
    """Returns the indices of both ends, and of each bucket's lowest and highest value."""
    if (count := len(values)) <= 2 * BUCKETS:
        return np.arange(count)
    width = -(-count // BUCKETS)
    buckets = np.pad(values, (0, -count % width), "edge").reshape(-1, width)
    starts = np.arange(0, count, width)
    return np.unique(np.concatenate([[0, count - 1], starts + buckets.argmin(1), starts + buckets.argmax(1)]))


def _end_of_rows(fd: int) -> int:
    """A last line that is half-written waits for its other half."""
    start = max(0, os.fstat(fd).st_size - MAX_ROW_BYTES)
    tail = os.pread(fd, MAX_ROW_BYTES, start)
    lines = tail.rfind(b"\n") + 1
    return start + (len(tail) if parse_row(tail[lines:]) else lines)


def _parse(lines: bytes) -> ByKey:
    """Arrow is fast but takes all or nothing, so a block with a bad line is halved until Python can do the rest."""
    keys = [*KEYS, *(key for prefix in _BY_SOURCE for key in _sources(lines, prefix))]
    if lines.startswith(b"{"):
        with suppress(pa.ArrowException):
            return _curves_of(_with_arrow(lines, keys))
    if len(lines) > MAX_ROW_BYTES and (middle := lines.find(b"\n", len(lines) // 2, -1) + 1):
        return _joined([_parse(lines[:middle]), _parse(lines[middle:])])
    rows = [row for line in lines.splitlines() if (row := parse_row(line))]
    return _curves_of({key: np.array([as_number(row.get(key)) for row in rows]) for key in ("step", *keys, *FLAGS)})


def _with_arrow(lines: bytes, keys: list[str]) -> dict[str, np.ndarray]:
    schema = pa.schema({"step": pa.int64()} | dict.fromkeys(keys, pa.float64()) | dict.fromkeys(FLAGS, pa.bool_()))
    table = pyarrow.json.read_json(
        pa.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines)),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
    )
    return {key: table[key].cast(pa.float64(), safe=False).to_numpy() for key in schema.names}


def _curves_of(columns: dict[str, np.ndarray]) -> ByKey:
    """A flag's curve has the steps that set it. A step whose loss is not finite counts as skipped."""
    steps = columns.pop("step")
    columns["skipped"] = np.where(np.isfinite(columns["loss"]), columns["skipped"], 1)
    is_row, curves = (steps >= 0) & (steps < 2**53), {}
    for key, values in columns.items():
        if (given := is_row & (values == 1 if key in FLAGS else np.isfinite(values))).any():
            curves[key] = steps[given].astype(np.int64), values[given]
    return curves


def _sources(lines: bytes, prefix: bytes) -> list[str]:
    """Finds the keys of a loss by source. They seldom change, so a sample of the lines that have any is enough."""
    pattern, found = re.compile(prefix + rb'(?:[^"\\\n]|\\.)*"'), set()
    at = lines.find(prefix) if b"/" in lines else -1  # One byte is far quicker to look for.
    while at >= 0:
        end = lines.find(b"\n", at) % (len(lines) + 1)
        found.update(pattern.findall(lines, at, min(end, at + MAX_ROW_BYTES)))
        at = lines.find(prefix, max(end, at + len(lines) // 256))
    keys = []
    for key in sorted(found)[:MAX_SOURCES]:
        with suppress(ValueError):
            keys.append(json.loads(key).encode().decode())
    return list(dict.fromkeys(keys))


def _joined(parts: list[ByKey]) -> ByKey:
    joined = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        steps, values = zip(*(part[key] for part in parts if key in part), strict=True)
        joined[key] = np.concatenate(steps), np.concatenate(values)
    return joined


def as_number(value: Any) -> float:
    """Returns NaN for anything but a finite number."""
    return float(value) if isinstance(value, int | float) and abs(value) < 1e308 else np.nan
