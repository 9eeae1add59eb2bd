"""Rank 0 reports a run through one object, which serves the terminal, `metrics.jsonl` and the loggers."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from ...parallel_state.errors import Failure, Refusal
from ..config.schema import Config
from ..config.timetable import Timetable
from . import loggers
from .display import Display
from .metrics_file import Metrics, MetricsFile
from .scores import drop_scores_after, take_unlogged

LOGGERS_CLOSE_S, LOGGERS_CLOSE_AFTER_ERROR_S = 60, 1.5


class Watcher:
    """Make it only once the run's folder is locked, since it cuts the metrics and the scores back to `done_steps`."""

    def __init__(self, config: Config, done_steps: int, timetable: Timetable | None = None) -> None:
        loggers.check_loggers(config.log)
        self._run_dir = Path(config.run.dir)
        try:
            self._file = MetricsFile(self._run_dir, done_steps)
            drop_scores_after(self._run_dir, done_steps)
        except OSError as error:
            advice = "Make room there, or choose another run.dir."
            raise Refusal(f"cannot write the metrics in run.dir={config.run.dir}: {error}. {advice}") from None
        self._display = Display(config.train.steps, done_steps, config.log.every, timetable)
        self._loggers = loggers.start_loggers(config, done_steps, self.note)
        self.log_scores()
        self._close_s = min(LOGGERS_CLOSE_S, config.run.timeout_s / 2)  # A hung logger must not look like a stall.
        self._write_failed = False
        if self._file.dropped_rows:
            self.note(f"moved the metrics after step {done_steps} to {self._file.dropped_path}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._display.close()
        self.log_scores()
        # After an error the job is about to be killed, and the error has to be told first.
        deadline = time.monotonic() + (min(self._close_s, LOGGERS_CLOSE_AFTER_ERROR_S) if error_type else self._close_s)
        for logger in self._loggers:
            logger.close(deadline)
        with suppress(*([Failure] if error_type else [])):
            self.flush()

    def note(self, text: str) -> None:
        self._display.note(text)

    def record(self, metrics: Metrics) -> None:
        """Takes one step's metrics, which must be plain Python values."""
        try:
            self._file.append(metrics)
        except OSError as error:  # The disk has until the next checkpoint to recover.
            if not self._write_failed:
                self._write_failed = True
                self.note(f"warning: cannot write {self._file.path}: {error.strerror}. Its rows wait in memory.")
        self._display.record(metrics)
        for logger in self._loggers:
            logger.record(dict(metrics))

    def log_scores(self) -> None:
        """Gives the loggers the scores that are new, whichever job has written them."""
        _log_scores(self._run_dir, self._loggers)

    def flush(self) -> None:
        """Puts `metrics.jsonl` on disk, so that no checkpoint is ahead of it."""
        try:
            self._file.sync()
        except OSError as error:
            advice = "Make room there, or let it be written, then start the run again to resume it."
            raise Failure(f"cannot write {self._file.path}: {error.strerror}. {advice}") from None


def log_late_scores(config: Config, done_steps: int, note: Callable[[str], None]) -> None:
    """Logs the scores that came after training had ended. Call it only while the run's folder is locked."""
    _log_scores(Path(config.run.dir), started := loggers.start_loggers(config, done_steps, note))
    deadline = time.monotonic() + LOGGERS_CLOSE_S
    for logger in started:
        logger.close(deadline)


def _log_scores(run_dir: Path, started: list[loggers.BackgroundLogger]) -> None:
    for row in take_unlogged(run_dir) if started else ():
        for logger in started:
            logger.record(row)
