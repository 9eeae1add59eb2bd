"""What runs have reached and what it cost, worked out from their curves."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...engine.config.timetable import planned_steps
from ...engine.watch.display import duration
from ..ui.curves import ByKey
from .columns import ABSENT, Rows
from .runs import Run

WINDOW_SHARE = 0.02  # One step's loss is mostly its batch's, so a mean over this share of the tokens is compared.
MOST_ENDS = 6


class _Tokens(NamedTuple):
    """Step `steps[i]` trained on the tokens from `edges[i]` to `edges[i + 1]`."""

    steps: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, curves: ByKey) -> "_Tokens | None":
        if "tokens" not in curves:
            return None
        steps, ends = curves["tokens"]
        # A run that was resumed from a copied checkpoint lacks its first rows.
        start = max(0, 2 * ends[0] - ends[1]) if steps[0] > 1 and len(ends) > 1 else 0
        return cls(steps, np.concatenate([[start], ends]))

    def reaches(self, tokens: float) -> bool:
        return self.edges[0] < tokens <= self.edges[-1]

    def step_size_at(self, tokens: float) -> float:
        index = np.searchsorted(self.edges, tokens)
        return self.edges[index] - self.edges[index - 1]

    def at(self, steps: np.ndarray) -> np.ndarray:
        return np.interp(steps, self.steps, self.edges[1:])


def figures(runs: list[Run]) -> list[Rows]:
    """Returns the table's sections, without the rows for which no run has a figure."""

    def row(key: str, reduce: Callable[[np.ndarray], float], text: Callable[[float], str]) -> list[str]:
        return [text(reduce(run.curves[key][1])) if key in run.curves else ABSENT for run in runs]

    def count(flag: str) -> list[str]:
        return [f"{len(run.curves.get(flag, [()])[0]):,}" if run.curves else ABSENT for run in runs]

    def last(values: np.ndarray) -> float:
        return values[-1]

    validations = sorted({key for run in runs for key in run.curves if key.startswith("valid_loss")})
    validations = validations if len(validations) > 2 else validations[:1]  # A single source's loss is the total.
    results = {
        "steps": [_progress(run) for run in runs],
        "tokens": row("tokens", last, "{:,.0f}".format),
        "final loss": [_final_loss(run.curves) for run in runs],
        **{f"last {key}": row(key, last, "{:.4f}".format) for key in validations},
        "best valid_loss": row("valid_loss", np.min, "{:.4f}".format),
        "skipped steps": count("skipped"),
        "restarts": count("restart"),
    }
    cost = {
        "tokens/s, median": row("tokens_per_s", np.median, "{:,.0f}".format),
        "MFU, median": row("mfu", np.median, "{:.1%}".format),
        "peak memory": row("peak_memory_bytes", np.max, lambda size: f"{size / 2**30:.2f} GiB"),
        "training time": row("step_s", np.sum, duration),
    }
    sections = results, _at_equal_tokens([run.curves for run in runs]), _last_scores(runs), cost
    return [{name: cells for name, cells in rows.items() if set(cells) != {ABSENT}} for rows in sections]


def _last_scores(runs: list[Run]) -> Rows:
    """A score is followed by its step, unless that is the run's last."""
    rows: Rows = {}
    for column, run in enumerate(runs):
        for row in run.scores:
            when = "" if run.curves and row["step"] == _last_step(run.curves) else f" at step {row['step']:,}"
            for key in row.keys() - {"step"}:
                rows.setdefault(key, [ABSENT] * len(runs))[column] = f"{row[key]:.4f}{when}"
    return dict(sorted(rows.items()))


def _last_step(curves: ByKey) -> int:
    return max(int(steps[-1]) for steps, _ in curves.values())


def _progress(run: Run) -> str:
    if not run.curves:
        return "no metrics"
    done, tokens = _last_step(run.curves), int(run.curves["tokens"][1][-1]) if "tokens" in run.curves else 0
    planned = planned_steps(run.config, done, tokens)
    return f"{done:,} of {planned:,}" if planned not in (None, done) else f"{done:,}"


def _final_loss(curves: ByKey) -> str:
    if "loss" in curves and curves["loss"][0][-1] == _last_step(curves):
        return f"{curves['loss'][1][-1]:.4f}"
    return "not finite" if curves else ABSENT


def _at_equal_tokens(runs: list[ByKey]) -> Rows:
    """Compares at the quarters of what all runs have trained on, and where a run ends that others have reached."""
    axes = [_Tokens.of(curves) for curves in runs]
    if len(known := [axis for axis in axes if axis]) < 2:
        return {}
    start, ends = max(axis.edges[0] for axis in known), sorted({axis.edges[-1] for axis in known})
    quarters = np.linspace(start, ends[0], 5)[1:].round().tolist() if start < ends[0] else []
    rows = {}
    for mark in sorted({*quarters, *ends[-MOST_ENDS:]}):
        if len(sizes := [axis.step_size_at(mark) for axis in known if axis.reaches(mark)]) > 1:
            window = max(WINDOW_SHARE * mark, *sizes)
            cells = [_mean_loss(curves, axis, mark - window, mark) for curves, axis in zip(runs, axes, strict=True)]
            rows[f"loss at {mark:,.0f} tokens"] = cells
    valid = [
        (axis.at(curves["valid_loss"][0]), curves["valid_loss"][1]) if axis and "valid_loss" in curves else None
        for curves, axis in zip(runs, axes, strict=True)
    ]
    if len(lasts := [curve[0][-1] for curve in valid if curve]) > 1:
        mark = min(lasts)
        rows[f"valid_loss at {mark:,.0f} tokens"] = [
            _interpolated(*curve, mark) if curve else ABSENT for curve in valid
        ]
    return rows


def _mean_loss(curves: ByKey, axis: _Tokens | None, start: float, end: float) -> str:
    """Each step counts by its tokens within the window."""
    if not (axis and axis.reaches(end)):
        return ABSENT
    steps, losses = curves.get("loss", (np.zeros(0), np.zeros(0)))
    weights = np.interp(steps, axis.steps, np.diff(axis.edges.clip(start, end)))
    return f"{np.average(losses, weights=weights):.4f}" if weights.sum() > 0 else "not finite"


def _interpolated(tokens: np.ndarray, losses: np.ndarray, mark: float) -> str:
    return ABSENT if mark < tokens[0] else f"{'~' * (mark not in tokens)}{np.interp(mark, tokens, losses):.4f}"
