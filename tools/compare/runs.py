"""Finds the runs that the command names, and reads what their folders hold."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...engine.config.stored import stage_folders, stored_config
from ...engine.config.yaml_reader import read_yaml
from ...engine.job.report import say
from ...engine.storage.checkpoints import CONFIG, newest_first
from ...engine.watch.metrics_file import NAME as METRICS
from ...engine.watch.scores import read_scores
from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from ..ui.curves import ByKey, Curves

MAX_DEPTH = 3
MAX_CONFIG_BYTES = 2**24
_SIGNS_OF_A_RUN = (CONFIG, "checkpoints", ".lock", "slurm", "ui")  # A run that has not yet trained has only these.


class Run(NamedTuple):
    name: str
    config: dict[str, Any]  # It is only parsed, since checking it would need its plugins.
    curves: ByKey
    scores: list[dict[str, Any]]  # Each scored milestone has a row.


def read_runs(paths: list[Path]) -> list[Run]:
    found: dict[str, Path] = {}
    empty = []
    for path in paths:
        if not os.path.exists(path):
            raise Refusal(f"{path} does not exist. Give a run's folder, such as runs/tiny, or a folder of runs.")
        runs = list(_runs_in(path.parent if path.name in (CONFIG, METRICS) else path, MAX_DEPTH))
        empty += [] if runs else [path]
        for run in runs:
            found.setdefault(os.path.realpath(run), Path(os.path.abspath(run)))
    if not found:
        raise Refusal(f"{empty[0]} holds no run. Give a folder that has a {METRICS}, or a folder of such folders.")
    for path in empty:  # A pattern such as runs/* also takes in exports and logs.
        say(f"warning: {path} holds no run, and is left out")
    folders = list(found.values())
    return [Run(_name(folder, folders), _config(folder), _curves(folder), read_scores(folder)) for folder in folders]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    """A recipe's folder has files of its own, so the runs inside a folder come before any sign but the metrics."""
    if os.path.exists(folder / METRICS):
        yield folder
        return
    inner = []
    with suppress(OSError):
        for path in _in_order(folder) if depth else ():
            if not path.name.startswith(".") and (path.name not in _SIGNS_OF_A_RUN or os.path.exists(path / METRICS)):
                inner += _runs_in(path, depth - 1)
    yield from inner or [folder] * any(os.path.exists(folder / sign) for sign in _SIGNS_OF_A_RUN)


def _in_order(folder: Path) -> list[Path]:
    """A recipe's stages come as its config lists them, and anything else by name."""
    paths, stages = sorted(folder.iterdir()), stage_folders(folder)
    return sorted(paths, key=lambda path: stages.index(path) if path in stages else len(stages))


def _parsed(path: Path) -> Any:
    return read_yaml(read_text(path, MAX_CONFIG_BYTES), str(path))


def _name(folder: Path, folders: list[Path]) -> str:
    """Returns as much of the path's end as tells it from the others."""
    length = 1
    while any(other.parts[-length:] == folder.parts[-length:] for other in folders if other != folder):
        length += 1
    return str(Path(*folder.parts[-length:]))


def _config(folder: Path) -> dict[str, Any]:
    problem = f"{folder / CONFIG} is not a config"
    try:
        if isinstance(config := _parsed(folder / CONFIG), dict):
            return config
    except Refusal as error:
        problem = str(error)
    for checkpoint in newest_first(folder):
        if isinstance(config := stored_config(checkpoint), dict):
            say(f"warning: {problem}; the keys are those of {checkpoint.name}")
            return config
    say(f"warning: {problem}; this run's keys are not compared")
    return {}


def _curves(folder: Path) -> ByKey:
    curves, path = Curves(), folder / METRICS
    try:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            curves.update(file)
            if not curves.by_key and file.read(1):
                say(f"warning: {path} has no row that can be read. It takes one JSON object a line.")
    except OSError as error:
        say(f"warning: {path} cannot be read: {error.strerror}")
    steps = curves.by_key.get("tokens", [[]])[0]
    if len(steps) and (missing := steps[-1] - steps[0] + 1 - len(steps)) > 0:
        say(f"warning: {path} lacks {missing:,} of the steps from {steps[0]:,} to {steps[-1]:,}")
    return curves.by_key
