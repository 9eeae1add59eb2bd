"""`ithaca eval` takes no lock and changes no checkpoint, so it may run beside the job that writes them."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ...parallel_state.errors import Failure, Interrupted, Refusal
from ..checkpoint.pins import pinned
from ..config.data import DataConfig
from ..config.schema import Config
from ..data import open_for_evaluation
from ..data.files import find_files
from ..data.sources import open_sources
from ..job.job import Job
from ..job.team import Team
from ..runtime.out_of_memory import explained_out_of_memory
from ..runtime.setup import start_runtime
from ..runtime.sharded_model import ShardedModel
from ..runtime.summary import summary, warnings
from ..watch.display import Display
from .loss import Selection, measure_loss
from .passkey import Prompts, passkey_prompts
from .results import Results, results_folder
from .scorer import Scorer
from .weights import for_its_weights, load_weights, names_of, weights_warnings

TRAINING_SAMPLES = 1000  # Without validation data, this many samples of each source are measured by default.

Note = Callable[[str], None]


def evaluate(config: Config, job: Job) -> None:
    """Prints the tables, and writes them with the plots and a JSON file. All ranks call it."""
    team, display, seq_len = Team(job.host_group, job.tick), Display(0, 0, 1), config.data.seq_len
    note: Note = display.note if job.rank == 0 else lambda text: None
    with ExitStack() as stack:
        with job.long_phase("starting"):
            if job.rank == 0:
                for path in (config.eval.weights or config.saves_in, config.model.init):
                    stack.enter_context(pinned(path, "an evaluation"))
            config, inherited = for_its_weights(config, team)
            runtime = start_runtime(config, job)
            selection, prompts = open_tasks(config, team, note)
            stack.enter_context(explained_out_of_memory(config, runtime))
            model = ShardedModel(config, runtime, job.beat)
            source = load_weights(config, model, team, note)
            name, weights = names_of(source, config)
            folder = Path(config.eval.dir or results_folder(Path(config.run.dir, "eval", name), weights))
            about = {
                "weights": weights,
                "step": source.checkpoint and source.checkpoint.step,
                "dtype": runtime.dtype,
                "seq_len": seq_len,
                "data": selection and ("validation" if _validates(config.data) else "training"),
            }
            if job.rank == 0:
                rows = summary(config, runtime, config.timetable())
                display.summary({key: rows[key] for key in ("model", "layout", "kernels")} | {"weights": weights})
            doubts = weights_warnings(source, config.saves_in, config.data.valid_share if selection else 0)
            for line in [*inherited, *warnings(config, runtime), *doubts]:
                if "is padding" not in line:  # Batches are of another size here.
                    note(line)
            results = team.each(lambda: Results(folder, about, note) if job.rank == 0 else None)
        scorer = Scorer(model, job, note)
        try:
            if selection:
                tally = measure_loss(scorer, selection, seq_len)
                if results:
                    results.add_loss(tally, selection, seq_len)
            for each in prompts:
                rows = each.measure(scorer)
                if results:
                    results.add_passkey(rows, last=each is prompts[-1])
        except Interrupted as stop:
            raise Failure(f"the evaluation was {stop}. Any task that it had finished is in {folder}.") from None
    note(f"\nWeights: {weights}. The results are in {folder}.")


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


def open_tasks(config: Config, team: Team, note: Note) -> tuple[Selection | None, list[Prompts]]:
    """A task that was asked for and cannot be done is refused. One that was only the default is left out."""
    settings, selection, prompts = config.eval, None, []
    tasks = settings.tasks or ["loss", "passkey"]
    if "loss" in tasks and (sources := open_for_evaluation(config, open_sources(config, team=team))):
        selection = Selection(sources, settings.samples or ("all" if _validates(config.data) else TRAINING_SAMPLES))
        for line in dict.fromkeys(selection.notes):  # Two sources may have the same path, and so the same note.
            note(line)
        if not _validates(config.data):
            note("There is no data.valid, so the loss is on data.train, which the model may have seen.")
        for path in team.lead(lambda: _also_trained_on(config.data)):
            note(f"warning: {path} is in data.train too, so the model may have seen it")
    elif "loss" in tasks:
        if settings.tasks:
            raise Refusal("eval.tasks has `loss`, but there is no data. Set data.valid.")
        note("No loss, since there is no data. Set data.valid.")
    if "passkey" in tasks:
        try:
            prompts = team.each(lambda: passkey_prompts(settings, config.model, config.data, config.tokenizer))
        except Refusal as refusal:
            if settings.tasks or settings.passkey_lengths or not selection:
                raise
            note(f"No passkey test: {refusal}")
    return selection, prompts
