"""Keeps a run's benchmark scores, which are metrics like those in `metrics.jsonl`, in a file for each milestone.

`scores/step-000500.json` holds one row, such as `{"step": 500, "eval/hellaswag/acc": 0.31}`. Another job may score a
milestone while the run trains, and a file that is replaced whole is safe on any filesystem, where a shared one is not.
"""

import json
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text, replace_file
from ..storage.checkpoints import step_name
from .metrics_file import Metrics, finite, parse_row

FOLDER, PREFIX = "scores", "eval/"
MAX_FILE_BYTES = 2**24
_SETTINGS = "settings"  # Under this key, a row tells what each task was scored with.
_LOGGED = ".logged"  # This file has the rows that TensorBoard and wandb were given.


def read_scores(run_dir: Path) -> list[Metrics]:
    """Returns each scored step's `step` and its finite `eval/<task>/<metric>`, oldest first. It never raises."""
    rows = [(step, _read(path)) for step, path in _files(run_dir).items()]
    found = [{"step": step} | {key: value for key, value in row.items() if _is_score(key, value)} for step, row in rows]
    return [row for row in found if len(row) > 1]


def write_scores(run_dir: Path, step: int, scores: dict[str, float], settings: dict[str, Any]) -> Path | None:
    """`settings` has an entry for each task that was scored. The step keeps its scores on other tasks.

    A quick look must not destroy what took hours, so scores under other settings go to the file that is returned.
    """
    earlier, aside = _read(path := _file(run_dir, step)), None
    if any(_settings(earlier).get(task, each) != each for task, each in settings.items()):
        aside = _aside(path)
        replace_file(aside, json.dumps(earlier) + "\n")
    row = {"step": step} | earlier | finite(scores) | {_SETTINGS: _settings(earlier) | settings}
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, json.dumps(row) + "\n")
    return aside


def is_scored(run_dir: Path, step: int, settings: dict[str, Any]) -> bool:
    stored = _settings(_read(_file(run_dir, step)))
    return all(stored.get(task) == each for task, each in settings.items())


def drop_scores_after(run_dir: Path, step: int) -> None:
    """Sets aside the scores of steps that are about to be trained again."""
    for path in [path for later, path in _files(run_dir).items() if later > step]:
        path.replace(_aside(path))


def attempt_file(run_dir: Path, step: int) -> Path:
    """It exists while the training job scores the step, and so afterwards if that killed the job."""
    return run_dir / FOLDER / f".scoring-{step_name(step)}"


def take_unlogged(run_dir: Path) -> list[Metrics]:
    """Returns the scores that no earlier call has. Only the holder of the run's lock may call it."""
    rows, logged = read_scores(run_dir), _read(ledger := run_dir / FOLDER / _LOGGED)
    scores = {f"{row['step']} {key}": value for row in rows for key, value in row.items() if key != "step"}
    if (now := {"step": 0} | scores) == (logged or {"step": 0}):
        return []
    with suppress(OSError):  # They are then logged again.
        replace_file(ledger, json.dumps(now))
    fresh = [{key: value for key, value in row.items() if logged.get(f"{row['step']} {key}") != value} for row in rows]
    return [row for row in fresh if len(row) > 1]


def _file(run_dir: Path, step: int) -> Path:
    return run_dir / FOLDER / f"{step_name(step)}.json"


def _aside(path: Path) -> Path:
    (folder := path.parent / "dropped").mkdir(exist_ok=True)
    names = (path.stem + f"-{number}" * (number > 1) + path.suffix for number in count(1))
    return next(folder / name for name in names if not (folder / name).exists())


def _files(run_dir: Path) -> dict[int, Path]:
    with suppress(OSError):
        matches = (re.fullmatch(r"step-([0-9]{6,15})\.json", path.name) for path in (run_dir / FOLDER).iterdir())
        return dict(sorted((int(match[1]), run_dir / FOLDER / match[0]) for match in matches if match))
    return {}


def _read(path: Path) -> Metrics:
    with suppress(OSError, Refusal):
        return (path.is_file() and parse_row(read_text(path, MAX_FILE_BYTES).encode())) or {}
    return {}


def _settings(row: Metrics) -> dict[str, Any]:
    return settings if isinstance(settings := row.get(_SETTINGS), dict) else {}


def _is_score(key: str, value: Any) -> bool:
    return key.startswith(PREFIX) and type(value) in (int, float) and abs(value) < 1e308
