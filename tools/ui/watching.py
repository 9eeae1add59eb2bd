"""Answers the page's requests about runs. A recipe's steps are counted through all of its stages."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from ...engine.checkpoint.holder import parse_record
from ...engine.watch.metrics_file import NAME as METRICS
from ...engine.watch.scores import FOLDER as SCORES
from ...engine.watch.scores import read_scores
from . import checkpoints
from .curves import KEYS, Curves, as_number
from .folder import RESUME, RunsFolder
from .layers import Layers
from .states import Progress, RunState, States
from .wording import in_page_words

KEPT_CURVES = 24  # Those of so many runs or stages stay in memory. The page shows up to 8 runs.
KEPT_HEAT_MAPS = 2  # Only the current run has one.
SHOWN_CHECKPOINTS = 50
SHOWN_LINES = 1000


class Watching:
    def __init__(self, folder: RunsFolder, states: States) -> None:
        self._folder, self._states = folder, states
        self._curves_of = lru_cache(KEPT_CURVES)(lambda run: Curves())
        self._layers_of = lru_cache(KEPT_HEAT_MAPS)(lambda run: Layers())

    def runs(self) -> dict[str, Any]:
        runs = [self._summary(name, path) for name, path in self._folder.runs().items()]
        return {"runs": runs, "slurm_error": self._states.queue.error}

    def run(self, name: str) -> dict[str, Any]:
        own, job = self._own_and_job(path := self._folder.run(name))
        saved = [entry for stage, offset in _offsets(own) for entry in self._checkpoints(stage, offset)]
        # A start that has trained nothing has left no trace of its overrides in the run's config.
        asked = self._folder.tail(path / RESUME)
        is_unused = asked.changed_at > own.stage.trained_at
        ranks = (saved[-1].get("ranks") if saved else own.launch.get("ranks")) or 1
        resume = {"where": "slurm" if own.on_slurm else "local", "ranks": str(ranks), "overrides": ""}
        return self._summary(name, path) | {
            "owner": job.owner + (f", waiting ({job.job.reason})" if job.job and job.job.waits else ""),
            "error": in_page_words(job.error),
            "saves": own.stage.saves,
            "saved_step": None if own.stage.checkpoints is None else saved[-1]["at"] if saved else 0,
            "resume": resume | (parse_record(asked.content) if is_unused else {}),
            "stages": [_stage(stage, offset, own) for stage, offset in _offsets(own)] if own.is_recipe else [],
            "checkpoints": saved,
            "log_file": str(job.log_path.relative_to(job.path)) if job.log.changed_at else None,
            "log_at": job.log.changed_at,
            "log_is_old": job.log_is_old,
            "log": "\n".join(job.log.text.splitlines()[-SHOWN_LINES:]),
        }

    def curves(self, name: str, first: float = -math.inf, last: float = math.inf) -> dict[str, Any]:
        joined: dict[str, list[list[float]]] = {}
        for stage, offset in _offsets(self._states.of(self._folder.run(name))):
            curves, found = self._curves_of(stage.path), self._scores(stage.path)
            with suppress(OSError), self._folder.reading(stage.path / METRICS) as file:
                curves.update(file)
                found |= curves.thinned(first - offset, last - offset)
            for key, (steps, values) in found.items():
                all_steps, all_values = joined.setdefault(key, [[], []])
                all_steps += [step + offset for step in steps]
                all_values += values
        return joined

    def layers(self, name: str, statistic: str, first: float = -math.inf, last: float = math.inf) -> dict[str, Any]:
        """Of a recipe, it takes the last stage that has steps in view."""
        stages = list(_offsets(self._states.of(self._folder.run(name))))
        in_view = [(stage, offset) for stage, offset in stages if stage.step and offset < last]
        stage, offset = (in_view or stages[:1])[-1]
        layers = self._layers_of(stage.path)
        with suppress(OSError), self._folder.reading(stage.path / METRICS) as file:
            layers.update(file)
            return layers.heat_map(statistic, first, last, offset) | ({"stage": stage.name} if stage.name else {})
        return {"statistics": []}

    def _own_and_job(self, path: Path) -> tuple[RunState, RunState]:
        """Returns a run's state, and the one that knows its job: for a stage under way, that is its recipe's."""
        own = self._states.of(path)
        if (recipe := self._folder.recipe_of(path)) and (own.stage.held or not own.is_finished):
            job = self._states.of(recipe)
            return own, job if job.stage.path == path else own
        return own, own

    def _summary(self, name: str, path: Path) -> dict[str, Any]:
        (own, job), recipe = self._own_and_job(path), self._folder.recipe_of(path)
        trained = [(stage, offset) for stage, offset in _offsets(own) if stage.step] or [(own.stage, 0)]
        stage, offset = trained[-1]
        numbers = {key: as_number(stage.last_row.get(key)) for key in KEYS}
        numbers["tokens"] = sum(as_number(each.last_row.get("tokens")) for each, _ in trained)
        steps = [each.steps for each in own.stages]
        return {
            "name": name,
            "recipe": recipe and str(recipe.relative_to(self._folder.root)),
            "state": job.state,
            "step": offset + stage.step,
            "steps": sum(filter(None, steps)) if all(steps) else None,
            "changed_at": own.changed_at,
            "scored_at": max(self._folder.changed_at(each.path / SCORES) for each in own.stages),
            "last": {key: value for key, value in numbers.items() if not math.isnan(value)},
        }

    def _checkpoints(self, stage: Progress, offset: int) -> Iterator[dict[str, Any]]:
        for step, path in list((stage.checkpoints or {}).items())[-SHOWN_CHECKPOINTS:]:
            described = checkpoints.describe(step, path, self._folder, stage.path)
            yield described | {"stage": stage.name, "at": offset + step}

    def _scores(self, run: Path) -> dict[str, list[list[float]]]:
        """Benchmarks are scored seldom, so their curves need no thinning."""
        curves: dict[str, list[list[float]]] = {}
        is_inside = all(map(self._folder.contains, [run / SCORES, *self._folder.entries(run / SCORES)]))
        for row in read_scores(run) if is_inside else ():
            for key in sorted(row.keys() - {"step"}):
                steps, values = curves.setdefault(key, [[], []])
                steps.append(row["step"])
                values.append(row[key])
        return curves


def _offsets(run: RunState) -> Iterator[tuple[Progress, int]]:
    """Yields each stage with the steps that come before it."""
    lengths = (max(stage.step, stage.steps or 0) for stage in run.stages[:-1])
    return zip(run.stages, accumulate(lengths, initial=0), strict=True)


def _stage(stage: Progress, offset: int, recipe: RunState) -> dict[str, Any]:
    is_current = stage is recipe.stage and (stage.held or not stage.is_finished)
    state = recipe.state if is_current else "finished" if stage.is_finished else "waiting"
    return {"name": stage.name, "state": state, "step": stage.step, "steps": stage.steps, "offset": offset}
