"""Opens the tasks that `eval.tasks` names, and measures a model on them."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Failure, Interrupted, Refusal
from ..config.data import DataConfig
from ..config.evaluation import BENCHMARK_KEYS, OWN_TASKS
from ..config.schema import Config
from ..data import open_for_evaluation
from ..data.files import find_files
from ..data.sources import open_sources
from ..job.job import Job
from ..job.team import Team
from ..runtime.sharded_model import ShardedModel
from ..weights.model_record import ModelRecord
from .benchmarks import Benchmarks
from .loss import Selection, measure_loss
from .passkey import Prompts, passkey_prompts
from .results import Results
from .scorer import Scorer

TRAINING_SAMPLES = 1000  # Without validation data, this many samples of each source are measured by default.

Note = Callable[[str], None]
Record = Callable[[Results, str], None]  # It gets the results so far, and the task that has just finished.


class Suite:
    """All ranks make one, and call it together. `open_benchmarks` starts a process, which `close` ends.

    A task that was asked for and cannot be done is refused. One that was only the default is left out.
    """

    def __init__(self, config: Config, team: Team, note: Note) -> None:
        self._config, self._team, self._note = config, team, note
        settings = config.eval
        self.selection = self._open_loss() if "loss" in (settings.tasks or OWN_TASKS) else None
        self._prompts = self._open_passkey() if "passkey" in (settings.tasks or OWN_TASKS) else []
        self._benchmarks: Benchmarks | None = None
        for key in BENCHMARK_KEYS if not settings.benchmarks else ():
            if getattr(settings, key):
                note(f"warning: eval.{key} has no effect, since eval.tasks names no task of the harness")
        chat = ModelRecord.inherited_by(config).chat
        if settings.benchmarks and not settings.chat and chat and chat.has_turns:
            note("These weights were tuned on conversations. eval.chat=true asks the tasks in their chat template.")

    def open_benchmarks(self, job: Job) -> None:
        if self._config.eval.benchmarks:
            self._benchmarks = Benchmarks(self._config, self._team, self._note, lambda: job.stop_requested)
            for line in self._benchmarks.open():
                self._note(line)

    def close(self) -> None:
        if self._benchmarks:
            self._benchmarks.close()

    def results_in(self, folder: Path, weights: str, step: int | None, dtype: str) -> Results | None:
        """Only rank 0 gets any."""
        data = self._config.data
        about = {
            "weights": weights,
            "step": step,
            "dtype": dtype,
            "seq_len": data.seq_len,
            "data": self.selection and ("validation" if _validates(data) else "training"),
        }
        return self._team.each(lambda: Results(folder, about, self._note) if self._team.rank == 0 else None)

    def measure(
        self, model: ShardedModel, job: Job, results: Results | None, record: Record = lambda results, task: None
    ) -> None:
        """Rank 0 calls `record` after each task. A task's failure is raised once the others have had their turn."""
        own = ["loss"] * bool(self.selection) + ["passkey"] * bool(self._prompts)
        failures = []
        for task in *own, *self._config.eval.benchmarks:
            try:
                self._measure(task, model, job, results)
                self._team.each(lambda task=task: results and record(results, task))
            except Interrupted:
                raise
            except Failure as failure:
                failures.append(failure)
        if failures:
            raise failures[0] if len(failures) == 1 else Failure("\n".join(map(str, failures)))

    def _measure(self, task: str, model: ShardedModel, job: Job, results: Results | None) -> None:
        def add(method: Callable[..., None], *arguments: Any) -> None:
            self._team.each(lambda: results and method(results, *arguments))

        scorer, seq_len = Scorer(model, job, self._note), self._config.data.seq_len
        if task == "loss":
            assert self.selection
            add(Results.add_loss, measure_loss(scorer, self.selection, seq_len), self.selection, seq_len)
        elif task == "passkey":
            for prompts in self._prompts:
                add(Results.add_passkey, prompts.measure(scorer), prompts is self._prompts[-1])
        else:
            assert self._benchmarks
            found = self._benchmarks.score(task, model, job)
            add(Results.add_benchmark, task, found["rows"], found["answers"], self._config.eval.chat)

    def _open_loss(self) -> Selection | None:
        config, team, note = self._config, self._team, self._note
        if not (sources := open_for_evaluation(config, open_sources(config, team=team))):
            if config.eval.tasks:
                raise Refusal("eval.tasks has `loss`, but there is no data. Set data.valid.")
            return note("No loss, since there is no data. Set data.valid.")
        selection = Selection(sources, config.eval.samples or ("all" if _validates(config.data) else TRAINING_SAMPLES))
        for line in dict.fromkeys(selection.notes):  # Two sources may have the same path, and so the same note.
            note(line)
        if not _validates(config.data):
            note("There is no data.valid, so the loss is on data.train, which the model may have seen.")
        for path in team.lead(lambda: _also_trained_on(config.data)):
            note(f"warning: {path} is in data.train too, so the model may have seen it")
        return selection

    def _open_passkey(self) -> list[Prompts]:
        config, settings = self._config, self._config.eval
        try:
            return self._team.each(lambda: passkey_prompts(settings, config.model, config.data, config.tokenizer))
        except Refusal as refusal:
            if settings.tasks or settings.passkey_lengths or not self.selection:
                raise
            self._note(f"No passkey test: {refusal}")
            return []


def _validates(data: DataConfig) -> bool:
    return bool(data.valid or data.valid_share)


def _also_trained_on(data: DataConfig) -> list[str]:
    trained = {file for entry in data.train if entry.weight != 0 for file in _real_files(entry.path)}
    return [entry.path for entry in data.valid if _real_files(entry.path) & trained]


def _real_files(source: str) -> set[str]:
    """An evaluation does not need the training data, so it may be gone."""
    with suppress(Refusal):
        return set(map(os.path.realpath, find_files(source)))
    return set()
