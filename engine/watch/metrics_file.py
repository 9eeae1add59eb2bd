"""`metrics.jsonl`: one object a step, each step once."""

import json
import math
import mmap
import os
from io import BufferedReader
from pathlib import Path
from typing import Any

Metrics = dict[str, Any]


class MetricsFile:
    """Opening it moves the rows after `done_steps`, which are about to be trained again, to a file beside it."""

    def __init__(self, folder: Path, done_steps: int) -> None:
        self.path, self.dropped_path = folder / "metrics.jsonl", folder / "metrics.dropped.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a+b", buffering=0)
        self._unwritten = bytearray()
        with self.path.open("rb") as old:
            end, last_step = _end_of_step(old, done_steps)
            self.dropped_rows = _keep_dropped(old, end, self.dropped_path, range(done_steps + 1, last_step + 1))
        self._file.truncate(end)
        if end and os.pread(self._file.fileno(), 1, end - 1) != b"\n":
            self._unwritten += b"\n"

    def append(self, metrics: Metrics) -> None:
        """After an OSError the row is held, and goes out with the next one."""
        self._unwritten += json.dumps(_finite(metrics), allow_nan=False).encode() + b"\n"
        self._write()

    def sync(self) -> None:
        self._write()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _write(self) -> None:
        while self._unwritten:
            del self._unwritten[: self._file.write(bytes(self._unwritten))]


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _row(line: bytes) -> Metrics | None:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _end_of_step(file: BufferedReader, step: int) -> tuple[int, int]:
    """Where the rows up to `step` end, and the highest step after them. It reads from the end, and only that far."""
    end, last_step = file.seek(0, os.SEEK_END), step
    if end:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if row := _row(text[start:end]):
                    if row["step"] <= step:
                        break
                    last_step = max(last_step, row["step"])
                end = start
    return end, last_step


def _identity(line: bytes, row: Metrics | None) -> int:
    """A step that is replayed to the same result is the same row, whatever its timing."""
    return hash(repr([row.get(key) for key in ("step", "loss", "grad_norm", "lr")]) if row else line.strip())


def _keep_dropped(file: BufferedReader, start: int, path: Path, steps: range) -> int:
    """Append the lines from `start` that `path` lacks, so a job that keeps failing does not fill it. Count the rows."""
    if start == file.seek(0, os.SEEK_END):
        return 0
    file.seek(start)
    known, line, count = set(), b"\n", 0
    with path.open("a+b") as dropped:
        dropped.seek(0)
        for line in dropped:
            if not (row := _row(line)) or row["step"] in steps:
                known.add(_identity(line, row))
        if not line.endswith(b"\n"):
            dropped.write(b"\n")
        for line in file:
            row = _row(line)
            count += row is not None
            torn = row is None and not line.endswith(b"\n")
            if line.strip() and not torn and _identity(line, row) not in known:
                dropped.write(line.rstrip(b"\r\n") + b"\n")
        dropped.flush()
        os.fsync(dropped.fileno())
    return count
