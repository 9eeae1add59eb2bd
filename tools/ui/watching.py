"""Answers the page's requests about runs."""

import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...engine.checkpoint.contents import Contents
from ...engine.checkpoint.folder import MILESTONE
from ...engine.storage.checkpoints import MANIFEST
from ...engine.watch.metrics_file import NAME as METRICS
from ...parallel_state.errors import Failure
from .curves import KEYS, Curves, as_number
from .folder import RunsFolder
from .layers import Layers
from .states import RunState, States

KEPT_RUNS = 10  # Their curves stay in memory. The page shows up to 8.
KEPT_HEAT_MAPS = 2  # Only the current run has one.
SHOWN_CHECKPOINTS = 50
SHOWN_LINES = 200


class Watching:
    def __init__(self, folder: RunsFolder, states: States) -> None:
        self._folder, self._states = folder, states
        self._curves_of = lru_cache(KEPT_RUNS)(lambda run: Curves())
        self._layers_of = lru_cache(KEPT_HEAT_MAPS)(lambda run: Layers())

    def runs(self) -> dict[str, Any]:
        runs = [_summary(name, self._states.of(path)) for name, path in self._folder.runs().items()]
        return {"runs": runs, "slurm_error": self._states.slurm_error}

    def run(self, name: str) -> dict[str, Any]:
        run = self._states.of(self._folder.run(name))
        checkpoints = [self._checkpoint(*entry) for entry in list(run.checkpoints.items())[-SHOWN_CHECKPOINTS:]]
        return _summary(name, run) | {
            "owner": run.owner + (f", waiting ({run.job.reason})" if run.job and run.job.waits else ""),
            "error": run.error,
            "saves": run.saves,
            "on_slurm": run.on_slurm,
            "ranks": (checkpoints[-1].get("ranks") if checkpoints else run.launch.get("ranks")) or 1,
            "checkpoints": checkpoints,
            "log_file": str(run.log_path.relative_to(run.path)) if run.log.changed_at else None,
            "log": "\n".join(run.log.text.splitlines()[-SHOWN_LINES:]),
        }

    def curves(self, name: str, first: float = -math.inf, last: float = math.inf) -> dict[str, Any]:
        path = self._folder.run(name)
        curves = self._curves_of(path)
        with suppress(OSError), self._folder.reading(path / METRICS) as file:
            curves.update(file)
            return curves.thinned(first, last)
        return {}

    def layers(self, name: str, statistic: str, first: float = -math.inf, last: float = math.inf) -> dict[str, Any]:
        path = self._folder.run(name)
        layers = self._layers_of(path)
        with suppress(OSError), self._folder.reading(path / METRICS) as file:
            layers.update(file)
            return layers.heat_map(statistic, first, last)
        return {"statistics": []}

    def _checkpoint(self, step: int, path: Path) -> dict[str, Any]:
        if not (changed_at := self._folder.changed_at(path / MANIFEST)):
            return {"step": step, "problem": f"it has no {MANIFEST} in the runs' folder"}
        try:
            return {"step": step, "milestone": (path / MILESTONE).exists()} | _manifest(path, changed_at)
        except Failure as error:
            return {"step": step, "problem": str(error)}


def _summary(name: str, run: RunState) -> dict[str, Any]:
    numbers = {key: as_number(run.last_row.get(key)) for key in KEYS}
    return {
        "name": name,
        "state": run.state,
        "step": run.step,
        "steps": run.steps,
        "changed_at": run.changed_at,
        "last": {key: value for key, value in numbers.items() if not math.isnan(value)},
    }


@lru_cache(maxsize=1024)
def _manifest(path: Path, changed_at: float) -> dict[str, Any]:
    manifest = (contents := Contents.in_run(path)).manifest
    size = sum(contents.file_sizes().values())
    return {"saved_at": manifest.saved_at.timestamp(), "ranks": manifest.ranks, "bytes": size}
