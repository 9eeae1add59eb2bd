"""Keeps `metrics.jsonl`, which has one object for each step, however often the run resumes."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...parallel_state.errors import Refusal
from .breakdown import not_finite

Metrics = dict[str, Any]
NAME = "metrics.jsonl"
MAX_ROW_BYTES = 2**18  # Readers take a longer line for no row. The statistics of 100 layers take up to 45 KB.


class MetricsFile:
    """Opening it moves the rows after `done_steps`, which are about to be trained again, to a file beside it."""

    def __init__(self, folder: Path, done_steps: int) -> None:
        self.path, self.dropped_path = folder / NAME, folder / "metrics.dropped.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        with self.path.open("rb") as old:
            check_encoding(old)
            end, last_step = _end_of_step(old, done_steps)
            self.dropped_rows = _keep_dropped(old, end, self.dropped_path, range(done_steps + 1, last_step + 1))
        os.truncate(self.path, end)
        self._unwritten = bytearray()

    def append(self, metrics: Metrics) -> None:
        """After an OSError the row is held, and goes out with the next one."""
        if kinds := not_finite(metrics):  # Both become null, but an infinity shows where the NaNs began.
            metrics = metrics | {"not_finite": kinds}
        self._unwritten += json.dumps(finite(metrics), allow_nan=False).encode() + b"\n"
        self._write(sync=False)

    def sync(self) -> None:
        self._write(sync=True)

    def _write(self, sync: bool) -> None:
        """The file is opened anew each time, since an editor may have replaced it, cut it short or deleted it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            try:
                if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    file.write(b"\n")
                written = 0
                while written < len(self._unwritten):
                    written += file.write(self._unwritten[written:])
                if sync:
                    os.fsync(file.fileno())
            except OSError:
                file.truncate(size)  # The rows go out whole next time, into whichever file is there then.
                raise
        self._unwritten.clear()


def check_encoding(file: BinaryIO) -> None:
    """Rows are appended and found by their bytes, which works only in UTF-8."""
    if (encoding := json.detect_encoding(os.pread(file.fileno(), 4, 0))) in ("utf-16", "utf-32"):
        raise Refusal(f"{file.name} was saved as {encoding.upper()}. Save it as UTF-8, or move it away.")


def last_rows(folder: Path, step: int, seconds: float) -> list[Metrics]:
    """Returns the rows up to `step` that took the last `seconds` of training."""
    rows = []
    with (folder / NAME).open("rb") as file:
        for row, _ in _rows_backwards(file):
            if seconds <= 0:
                break
            if row["step"] <= step:
                rows.append(with_not_finite(row))
                seconds -= row["step_s"]
    return rows[::-1]


def finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def with_not_finite(row: Metrics) -> Metrics:
    """Puts back the values that a stored row's `not_finite` spells out."""
    if isinstance(kinds := row.pop("not_finite", None), dict):
        row |= {key: float(kind) for key, kind in kinds.items() if kind in ("nan", "inf", "-inf")}
    return row


def parse_row(line: bytes) -> Metrics | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _rows_backwards(file: BinaryIO) -> Iterator[tuple[Metrics, int]]:
    """Yields each row and where it ends. The cost is that of the rows taken, however long the file."""
    if end := file.seek(0, os.SEEK_END):
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ) as text:
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if row := parse_row(text[start:end]):
                    yield row, end
                end = start


def _end_of_step(file: BinaryIO, step: int) -> tuple[int, int]:
    """Returns where the rows up to `step` end, and the highest step after them."""
    last_step = step
    for row, end in _rows_backwards(file):
        if row["step"] <= step:
            return end, last_step
        last_step = max(last_step, row["step"])
    return 0, last_step


def _identity(line: bytes, row: Metrics | None) -> int:
    """A step that is replayed to the same result is the same row, whatever its timing."""
    return hash(repr([row.get(key) for key in ("step", "loss", "grad_norm", "lr")]) if row else line.strip())


def _keep_dropped(file: BinaryIO, start: int, path: Path, steps: range) -> int:
    """Counts the rows from `start` on, and appends only those that `path` lacks, so a crash loop cannot fill it."""
    if start == file.seek(0, os.SEEK_END):
        return 0
    file.seek(start)
    known, line, count = set(), b"\n", 0
    with path.open("a+b") as dropped:
        dropped.seek(0)
        for line in dropped:
            if not (row := parse_row(line)) or row["step"] in steps:
                known.add(_identity(line, row))
        if not line.endswith(b"\n"):
            dropped.write(b"\n")
        for line in file:
            row = parse_row(line)
            count += row is not None
            torn = row is None and not line.endswith(b"\n")
            if line.strip() and not torn and _identity(line, row) not in known:
                dropped.write(line.rstrip(b"\r\n") + b"\n")
        dropped.flush()
        os.fsync(dropped.fileno())
    return count
