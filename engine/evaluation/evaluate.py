"""`ithaca eval` changes no checkpoint, so it may run beside the job that trains."""

import gc
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ...parallel_state.errors import Failure, Interrupted, Refusal
from ..checkpoint.lock import RunLock
from ..config.load import load_config
from ..config.schema import Config
from ..job.job import Job
from ..job.team import Team
from ..plan.estimate import changed
from ..runtime.out_of_memory import explained_out_of_memory
from ..runtime.setup import Runtime, start_runtime
from ..runtime.sharded_model import ShardedModel
from ..runtime.summary import summary, warnings
from ..storage.checkpoints import CONFIG, MANIFEST, newest_first, read_small, step_of
from ..storage.locations import locate
from ..watch.display import Display
from ..watch.watcher import log_late_scores
from .milestones import is_the_end, saved_milestones, unscored_checkpoints
from .results import Results, results_folder
from .suite import Note, Record, Suite
from .weights import for_its_weights, load_weights, names_of, weights_pinned, weights_warnings


def evaluate(config: Config, job: Job) -> None:
    """Prints the tables, and writes them with the plots and a JSON file. All ranks call it."""
    with ExitStack() as stack:
        _Evaluator(job, stack).measure(config)


def evaluate_milestones(config: Config, job: Job) -> None:
    """Measures each of the run's milestones that lacks scores, and adds those to its metrics. All ranks call it."""
    with ExitStack() as stack:
        evaluator, tried, failed = _Evaluator(job, stack), set(), []
        team, note = evaluator.team, evaluator.note

        def next_unscored() -> tuple[int, str] | None:  # The run may save further ones meanwhile.
            unscored = unscored_checkpoints(config).items()
            return next(((step, str(path)) for step, path in unscored if step not in tried), None)

        while found := team.lead(next_unscored):
            tried.add(found[0])
            try:
                _score_milestone(evaluator, config, *found)
            except Failure as failure:
                if isinstance(failure, Interrupted) or evaluator.cannot_open:
                    raise
                failed.append(found[0])
                note(f"warning: step {found[0]} is not scored in full: {failure}")
            gc.collect()  # The model's modules refer to one another, and the next milestone needs their memory.
        if not tried:
            count = team.lead(lambda: len(saved_milestones(config)))
            note(f"Nothing to do: {config.run.dir} has {'scores for every milestone' if count else 'no milestones'}.")
        with job.long_phase("logging the scores"):
            team.lead(lambda: _log_if_finished(config, note))
    if failed:
        raise Failure(f"the scoring of step {', '.join(map(str, failed))} failed, as is told above.")


class _Evaluator:
    """Opens the runtime and the tasks for its first weights, and keeps them for any others of the same run."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        self._job, self._stack, self._display = job, stack, Display(0, 0, 1)
        self.team = Team(job.host_group, job.tick)
        self.note: Note = self._display.note if job.rank == 0 else lambda text: None
        self._opened: tuple[Runtime, Suite] | None = None
        self.cannot_open = False  # The runtime or the tasks were refused, as they would be for any weights.

    def measure(self, config: Config, record: Record = lambda results, task: None) -> None:
        job, team, note, folder = self._job, self.team, self.note, None
        try:
            with ExitStack() as stack:
                with job.long_phase("starting"):
                    stack.enter_context(weights_pinned(config, team, "an evaluation"))
                    config, inherited = for_its_weights(config, team)
                    runtime, suite = self._opened = self._opened or self._open(config)
                    model = ShardedModel(config, runtime, job.beat)
                    source = load_weights(config, model, team, note)
                    name, weights = names_of(source, config)
                    folder = Path(config.eval.dir or results_folder(Path(config.run.dir, "eval", name), weights))
                    doubts = weights_warnings(source, config.saves_in, config.data.valid_share * bool(suite.selection))
                    self._introduce(config, runtime, weights, [*inherited, *warnings(config, runtime), *doubts])
                    step = source.checkpoint and source.checkpoint.step
                    results = suite.results_in(folder, weights, step, runtime.dtype)
                suite.measure(model, job, results, record)
        except Interrupted as stop:
            kept = f" Any task that it had finished is in {folder}." if folder else ""
            raise Interrupted(f"the evaluation was {stop}.{kept}") from None
        note(f"\nWeights: {weights}. The results are in {folder}.")

    def _open(self, config: Config) -> tuple[Runtime, Suite]:
        self.cannot_open = True
        runtime = start_runtime(config, self._job)
        self._stack.enter_context(explained_out_of_memory(config, runtime))  # It is one rank's, so it ends the job.
        suite = self._stack.enter_context(closing(Suite(config, self.team, self.note)))
        suite.open_benchmarks(self._job)
        self.cannot_open = False
        return runtime, suite

    def _introduce(self, config: Config, runtime: Runtime, weights: str, notes: list[str]) -> None:
        if self._job.rank == 0:
            rows = summary(config, runtime, config.timetable())
            self._display.summary({key: rows[key] for key in ("model", "layout", "kernels")} | {"weights": weights})
        for line in notes:
            if "is padding" not in line:  # Batches are of another size here.
                self.note(line)


def _score_milestone(evaluator: _Evaluator, config: Config, step: int, checkpoint: str) -> None:
    def seal() -> bytes:
        return read_small(locate(checkpoint) / MANIFEST).partition(b"\n")[0]

    def record(results: Results, task: str) -> None:
        if seal() == before:
            results.record_as_milestone(config, step, task)
        else:
            evaluator.note(f"warning: the run has rolled back past step {step}, so it does not get these scores")

    before = evaluator.team.lead(seal)
    folder = config.eval.dir and str(Path(config.eval.dir, locate(checkpoint).name))
    evaluator.measure(changed(config, eval={"weights": checkpoint, "dir": folder}), record)


def _log_if_finished(config: Config, note: Note) -> None:
    """TensorBoard and wandb take one writer at a time. An unfinished run's own job gives them the scores."""
    run_dir, saved = Path(config.run.dir), newest_first(locate(config.saves_in))
    if (config.log.tensorboard or config.log.wandb) and saved and is_the_end(saved[0]):
        with suppress(Refusal), ExitStack() as stack:  # A job that holds the lock logs them as it ends.
            trained_with = changed(load_config(run_dir / CONFIG), run={"dir": config.run.dir})
            stack.callback(RunLock(run_dir).release)
            log_late_scores(trained_with, step_of(saved[0]) or 0, note)
