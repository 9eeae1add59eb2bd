"""Shows and stores the results of `ithaca eval`, as tables, a JSON file and plots."""

import importlib.util
import json
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import replace_file
from ..checkpoint.files import explained, free_name
from ..config.schema import Config
from ..watch.metrics_file import finite
from ..watch.scores import PREFIX, write_scores
from ..watch.table import table
from .loss import Selection, position_ranges
from .scorer import Tally

LOSS_PLOT, PASSKEY_PLOT = "loss_by_position.png", "passkey.png"
NO_PLOTS = 'No plots, since matplotlib is not installed. Run `pip install -e ".[plots]"` in the checkout.'
ANSWERS = "answers.jsonl"
_FILES = ("results.json", "results.txt", ANSWERS, LOSS_PLOT, PASSKEY_PLOT)


class Results:
    """Only rank 0 has one. The files are written after each task, so that a stop loses only the one under way."""

    def __init__(self, folder: Path, about: dict[str, Any], note: Callable[[str], None]) -> None:
        self._folder, self._data, self._note, self._tables = folder, dict(about), note, []
        self._has_written = False
        self._answers: list[str] = []
        self._scores: dict[str, float] = {}  # They are the figures that a milestone adds to the run's metrics.
        with explained(f"cannot write the results in {folder}", "Set eval.dir.", Refusal):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        self._plots = importlib.util.find_spec("matplotlib") is not None

    def add_loss(self, tally: Tally, selection: Selection, seq_len: int) -> None:
        def figures(counts: Tally) -> dict[str, Any]:
            return {"targets": counts.targets, "loss": counts.loss, "perplexity": _exp(counts.loss)}

        def with_positions(counts: Tally) -> dict[str, Any]:
            ranges = [(first, last, counts[..., i, :]) for i, (first, last) in enumerate(position_ranges(seq_len))]
            rows = [{"first": first, "last": last} | figures(cell) for first, last, cell in ranges if cell.targets]
            return figures(counts) | {"by_position": rows}

        sources = {
            name: {"samples": selection.counts[i], "of_samples": selection.available[i]} | with_positions(tally[i])
            for i, name in enumerate(selection.names)
        }
        whole: dict[str, Any] = {"samples": len(selection), "of_samples": sum(selection.available)}
        whole |= with_positions(tally)
        self._data |= whole | {"sources": sources}
        self._scores |= {f"loss/{key}": whole[key] for key in ("loss", "perplexity")}
        named = [*sources.items(), *[("all", whole)] * (len(sources) > 1)]
        header = ["targets", "loss", "perplexity"]
        self._show(
            f"Loss on the {self._data['data']} data",
            ["source", "samples", *header],
            [[name, f"{row['samples']:,} of {row['of_samples']:,}", *_cells(row)] for name, row in named],
        )
        self._show(
            "Loss by position: the tokens of the document that the model has seen",
            ["position", *header],
            [[_span(row["first"], row["last"]), *_cells(row)] for row in whole["by_position"]],
        )
        self._write()

    def add_passkey(self, rows: list[dict[str, Any]], last: bool) -> None:
        """Takes the rows of one length, and shows the table once it has the `last` length's."""
        self._data["passkey"] = [*self._data.get("passkey", []), *rows]
        self._scores[f"passkey/{rows[0]['length']}"] = fmean(row["accuracy"] for row in rows)
        if last:
            self._show(
                "Passkey by length and depth: the keys retrieved, and the loss on their tokens",
                ["length", *(f"depth {row['depth']:g}" for row in rows)],
                [
                    [f"{length:,}", *(f"{row['accuracy']:.0%} {row['loss']:5.2f}" for row in by_depth)]
                    for length, by_depth in groupby(self._data["passkey"], lambda row: row["length"])
                ],
            )
        self._write()

    def add_benchmark(self, name: str, rows: list[dict[str, Any]], answers: list[dict[str, Any]], chat: bool) -> None:
        """Takes a row for each metric of the harness's task or group `name`, and one for each document."""
        self._data |= {"chat": chat, "benchmarks": [*self._data.get("benchmarks", []), *rows]}
        self._scores |= {f"{row['task']}/{row['metric']}": row["value"] for row in rows}
        self._answers += [json.dumps(finite(answer)) for answer in answers]
        self._show(
            f"{name}, by lm-evaluation-harness{', in the chat template' * chat}",
            ["task", "metric", "few-shot", "documents", "value", "stderr"],
            [
                [
                    row["task"],
                    row["metric"],
                    "-" if row["fewshot"] is None else str(row["fewshot"]),
                    f"{row['documents']:,}",
                    f"{row['value']:.4f}",
                    "-" if row["stderr"] is None else f"{row['stderr']:.4f}",
                ]
                for row in rows
            ],
        )
        self._write()

    def record_as_milestone(self, config: Config, step: int, task: str) -> None:
        """Adds the scores of the task that has just finished to the run's metrics."""
        scores, self._scores = {PREFIX + key: value for key, value in self._scores.items()}, {}
        settings = {task: config.eval.settings_by_task(config.data.seq_len)[task]}
        with explained(f"cannot write the scores in {config.run.dir}", "Make room there, or let it be written."):
            if aside := write_scores(Path(config.run.dir), step, scores, settings):
                self._note(f"warning: step {step} had scores for {task} with other settings. They are now in {aside}.")

    def _show(self, title: str, header: list[str], rows: list[list[str]]) -> None:
        self._tables.append(table(title, header, rows))
        self._note(f"\n{self._tables[-1]}")

    def _write(self) -> None:
        folder, data = self._folder, self._data
        texts = {
            "results.json": json.dumps(finite(data), indent=1),
            "results.txt": "\n\n".join([f"Weights: {data['weights']}", *self._tables]),
        }
        texts |= {ANSWERS: "\n".join(self._answers)} if self._answers else {}
        with explained(f"cannot write the results in {folder}", "Set eval.dir."):
            if not self._has_written:
                if not self._plots and data.keys() & {"by_position", "passkey"}:
                    self._note(NO_PLOTS)
                self._keep_earlier()
                self._has_written = True
            for name, text in texts.items():
                replace_file(folder / name, text + "\n")
            if self._plots and data.keys() & {"by_position", "passkey"}:
                from .plots import plot_loss, plot_passkey

                if data.get("by_position"):
                    plot_loss(data, data["weights"], folder / LOSS_PLOT)
                if "passkey" in data:
                    plot_passkey(data["passkey"], data["weights"], folder / PASSKEY_PLOT)

    def _keep_earlier(self) -> None:
        """Earlier results may have taken hours, on other tasks or data, and must not pass for this evaluation's."""
        if files := [file for name in _FILES if (file := self._folder / name).exists()]:
            aside = free_name(self._folder / "earlier-1", "earlier-")
            aside.mkdir()
            for file in files:
                file.rename(aside / file.name)
            self._note(f"The results that were in {self._folder} are now in {aside}.")


def results_folder(folder: Path, weights: str) -> Path:
    """Returns `folder`, or a numbered one beside it if it has the results of other weights of the same name."""
    return free_name(folder, f"{folder.name}-", lambda path: _has_other_results(path, weights))


def _has_other_results(folder: Path, weights: str) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        earlier = str(json.loads((folder / "results.json").read_bytes())["weights"])
        return os.path.exists(earlier) and os.path.realpath(earlier) != os.path.realpath(weights)
    return False


def _exp(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def _cells(row: dict[str, Any]) -> list[str]:
    return [f"{row['targets']:,}", f"{row['loss']:.6f}", f"{row['perplexity']:.4f}"]


def _span(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,} to {last:,}"
