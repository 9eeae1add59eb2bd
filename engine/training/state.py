"""A run in progress: the parts that the loop drives, opened in the order that refuses bad input soonest."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from ...parallel_state.errors import Failure, Interrupted
from ..checkpoint import CheckpointStore, Record
from ..checkpoint.pins import pin, pinned, unpin
from ..config.schema import Config
from ..data import prefetch
from ..data.samples import Anchors
from ..evaluation.scorer import Scorer
from ..job.job import Job
from ..job.team import Team
from ..runtime.batches import Batcher, StepBatch
from ..runtime.out_of_memory import explained_out_of_memory
from ..runtime.setup import start_runtime
from ..runtime.summary import device_name, summary, warnings
from ..runtime.trainer import Totals, Trainer
from ..watch.display import Display
from ..watch.hardware import peak_flops, peak_memory_bytes
from ..watch.metrics_file import NAME as METRICS
from ..watch.metrics_file import Metrics
from ..watch.stopwatch import Stopwatch
from ..watch.watcher import Watcher, log_late_scores
from ..weights.base import pin_for_earlier_adapters
from ..weights.inheritance import inherit
from ..weights.model_record import has_record
from ..weights.source import ResumeSource
from .checkpoint_dir import write_link
from .hooks import Hooks
from .profiling import Profiler
from .resume import SavedState, Start
from .run_folder import keep_beginnings, write_config
from .scoring import MilestoneScoring
from .stored_metrics import logs_to_store, restore_metrics

PREFETCHED_STEPS = 2


class Report(NamedTuple):
    """Signals, clocks and memory differ between ranks. Each reports its own with the step, and the highest counts."""

    stop: float
    fault: float
    save_overdue: float
    peak_memory_bytes: float
    data_s: float
    save_s: float


class RunState:
    """All ranks make one, and call its methods together. `stack` closes what it opens."""

    def __init__(self, config: Config, job: Job, hooks: Hooks, stack: ExitStack) -> None:
        self._reading, team = stack.enter_context(ExitStack()), Team(job.host_group, job.tick)
        if job.rank == 0 and config.model.init_is_a_path:
            self._reading.enter_context(pinned(config.model.init, f"the start of {config.run.dir}"))
        config, inherited = inherit(config, team)
        self.config, self.job, self._team, self._stack, self._watcher = config, job, team, stack, None
        self._display = Display(config.train.steps, 0, config.log.every)  # It serves until the first step is trained.
        self.hooks, self.has_gradients = hooks, False
        self._fault: Exception | None = None
        self._runtime = start_runtime(config, job)
        stack.enter_context(explained_out_of_memory(config, self._runtime))
        run_dir = Path(config.run.dir)
        self.store = stack.enter_context(CheckpointStore(config.checkpoint, run_dir, self.note, job.backstop, job.tick))
        own = self.store.resume_point()
        self._start = start = Start(ResumeSource.find(config, own, self.store.open))
        self.done_steps, self.last_step, self.timetable = start.done_steps, config.last_step, start.timetable
        self._samples, self.validation, self._model = start.open(team, job.world_size, self.note)
        self.scoring = MilestoneScoring(config, job, self.note, stack)
        if own:
            keep_beginnings(config, own.config)
        self.profiler = Profiler(config.profile, run_dir, job, self.note)
        self._base_record = start.source.check_base(team)
        self.trainer = Trainer(config, self._runtime, job.beat)
        start.restore(self.trainer)
        self.store.divide(self.trainer.state_pieces())
        self.guard, self.monitor = start.guard(), start.monitor()
        self._announce(inherited)
        self._peak_flops = peak_flops(device_name(job.device), self._runtime.dtype)
        self.steps = range(self.done_steps + 1, self.last_step + 1)
        self._batcher = cache(partial(Batcher, config, self._runtime.groups))
        self._batches, self._anchors = stack.enter_context(prefetch(self._read_batches(), PREFETCHED_STEPS)), {}
        self.stopwatch = Stopwatch()

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """The first step of each batch size may compile, so the watchdog allows it longer."""
        is_first = step == self.steps[0] or self.batch_size(step) != self.batch_size(step - 1)
        patience = self.job.long_phase("the first step") if is_first else nullcontext()
        with patience, self.profiler.step(step, self.stopwatch):
            yield

    def batch_size(self, step: int) -> int:
        return len(self.timetable.samples_of(step))

    def allow_for_smaller_batch(self, step: int) -> None:
        """Its loss and its norm are noisier, so the guards measure their levels anew."""
        if step > 1 and self.batch_size(step) < self.batch_size(step - 1):
            self.monitor = self.monitor.for_other_data()
            self.guard.recent_norms.clear()

    def next_batch(self, step: int) -> tuple[StepBatch, Anchors]:
        """Returns the batch, and the data's anchors after it. A rank that cannot read pads until all have heard."""
        every = self.config.log.layers_every
        with self.stopwatch.phase("data"), self._deferring_faults():
            batch, anchors = next(self._batches)
            return replace(batch, by_layer=bool(every) and step % every == 0), anchors
        return self._batcher(self.batch_size(step))(self._samples, 0, count=0), {}

    def layer_statistics(self, batch: StepBatch) -> Metrics:
        """A step that runs its forward passes again, without gradients, may compile."""
        with nullcontext() if batch.by_layer else self.job.long_phase("measuring a skipped step"):
            return self.trainer.layer_statistics(batch)

    def hook_gradients(self, step: int, totals: Totals) -> Totals:
        """A hook may change the gradients, so their norm is then taken again."""
        self.has_gradients = True
        with self.stopwatch.paused():
            self.hooks.call_and_agree("gradients", {"step": step, "loss": totals.loss, "grad_norm": totals.grad_norm})
        if not self.hooks.agreed.hooks_gradients:
            return totals
        squared_norm = self.trainer.gradients.squared_norm().cpu()
        dist.all_reduce(squared_norm, group=self.job.host_group)
        return replace(totals, grad_norm=math.sqrt(squared_norm))

    def accept(self, step: int, anchors: Anchors) -> None:
        """Call it once the step is sure to count. Until the first one does, the run's folder stays as it was."""
        self._anchors = anchors
        if step == self.steps[0]:
            with self.stopwatch.paused():
                self.store.roll_back()
                self._team.lead(self._take_over_folder)

    def report(self) -> Report:
        job, seconds = self.job, self.stopwatch.seconds
        return Report(
            stop=job.stop_requested,
            fault=bool(self._fault),
            save_overdue=self.store.overdue(),
            peak_memory_bytes=peak_memory_bytes(job.device),
            data_s=seconds["data"],
            save_s=seconds["save"],
        )

    def note(self, text: str) -> None:
        if self.job.rank == 0:
            (self._watcher or self._display).note(text)

    def validate(self, step: int) -> Metrics:
        """Returns the losses for the step's row, or none if the ranks have agreed to stop instead."""
        try:
            with self.stopwatch.phase("valid"):
                return self.validation.measure(Scorer(self.trainer, self.job, self.note))
        except Interrupted as stop:
            self.note(f"the validation of step {step} was {stop}; `ithaca eval` measures a checkpoint")
        except Failure as error:  # Its data cannot be read, which all ranks hear together.
            self._fault = error
        self.hooks.ask(stop=True)
        return {}

    def score(self, step: int) -> bool:
        """Scores a milestone, in time that belongs to no step. Returns whether a stop signal cut that short."""
        with self.stopwatch.paused():
            with self.job.long_phase("saving"):  # Scoring has no memory plan, and must not take the save down with it.
                self.store.wait()
            was_stopped = self.scoring.score(step, self.trainer, self._runtime.dtype)
            if self._watcher:
                self._watcher.log_scores()
            elif self.job.rank == 0 and not self.steps:
                with self.job.long_phase("logging the scores"):
                    log_late_scores(self.config, step, self.note)
        return was_stopped

    def metrics(self, step: int, totals: Totals, lr: float, skipped: bool) -> Metrics:
        """Returns the step's row, by this rank's clock."""
        config, report, (lap_s, phases) = self.config, Report(*totals.highest), self.stopwatch.lap()
        step_s = lap_s - phases["valid"]
        flops = totals.flops / step_s / self.job.world_size
        metrics = {
            "step": step,
            "loss": totals.loss,
            "grad_norm": totals.grad_norm,
            "lr": lr,
            "tokens": self.timetable.tokens_after(step),
            "targets": totals.targets,
            "step_s": step_s,
            "data_s": report.data_s,
            "save_s": report.save_s,
            "tokens_per_s": self.batch_size(step) * config.data.seq_len / step_s,
            "tflops": flops / 1e12,
            "peak_memory_bytes": int(report.peak_memory_bytes),
        }
        optional = {"mfu": self._peak_flops and flops / self._peak_flops, "skipped": skipped}
        optional |= {"restart": self.done_steps > 0 and step == self.steps[0], "valid_s": phases["valid"]}
        optional |= {"clipped_heads": totals.clipped_heads * (not skipped)}
        return metrics | totals.terms | totals.routing | {key: value for key, value in optional.items() if value}

    def record(self, metrics: Metrics) -> None:
        if self._watcher:
            with self._deferring_faults():
                self._watcher.record(metrics)

    def save(self, step: int) -> None:
        saved = SavedState(
            dtype=self._runtime.dtype,
            updates=self.trainer.optimizer.updates,
            from_scratch=self.trainer.from_scratch,
            recent_norms=list(self.guard.recent_norms),
            skipped_in_a_row=self.guard.skipped_in_a_row,
            monitor=self.monitor,
            expert_loads=self.trainer.balancer.state(),
            data=self._samples.state(self.timetable.samples_after(step), self._anchors),
            batches=[] if self.timetable.counts_steps else [*self.timetable.marks_until(step)],
            model=self._model.model_dump(mode="json"),
            **self._base_record,
        )
        with self.job.long_phase("saving"), self.stopwatch.phase("save"):
            if self._watcher:
                self._watcher.log_scores()  # A chained job may have added some.
                with self._deferring_faults():  # A checkpoint ahead of the metrics is better than none.
                    self._watcher.flush()
            logs = logs_to_store(self.config) if self.job.rank == 0 else {}
            record = Record.of(self.config, saved.model_dump(), self._model.files, logs)
            pieces = self.trainer.state_pieces()
            path = self.store.save(step, pieces, record, self.monitor.sound_step, partial(self._unpin_init, step))
            if self.hooks.functions["save"]:
                self.store.wait()
        self.hooks.saved()
        if path:
            with self.stopwatch.paused():
                self.hooks.call_and_agree("save", path)

    def way_back(self) -> str:
        with self.job.long_phase("saving"):
            return self.store.way_back(self.monitor.sound_step)

    def raise_faults(self, outcome: str) -> None:
        """If any rank has met a fault, all raise it, followed by the `outcome`."""

        def own() -> None:
            error = self._fault or self.hooks.failure
            if isinstance(error, Failure):
                raise type(error)(f"{error}\n{outcome}")
            if error:
                raise Failure(f"{error}. Mend that, then resume.\n{outcome}")

        self._team.each(own)

    @contextmanager
    def _deferring_faults(self) -> Iterator[None]:
        """A fault on one rank that leaves the weights sound waits until all ranks have heard of it and have saved."""
        try:
            yield
        except (Failure, OSError) as error:
            self._fault = self._fault or error

    def _announce(self, inherited: list[str]) -> None:
        """Writes what a new folder lacks, and shows the run's summary and its notes."""
        config, start, run_dir = self.config, self._start, Path(self.config.run.dir)
        if self.job.rank == 0:
            write_config(config, replace=False)
            write_link(config)
            self._display.summary(
                summary(config, self._runtime, self.timetable)
                | {"weights": start.source.describe(), "run": config.run.dir}
                | ({"checkpoints": config.checkpoint.dir} if config.checkpoint.dir else {})
            )
            self._had_metrics = (run_dir / METRICS).exists()
            if not self._had_metrics:  # Nothing can be lost, and a finished run takes no step.
                self._restore_metrics()
        notes = start.notes(self._samples, self.validation)
        if limit := self.trainer.logit_limit:
            notes.append(f"QK-clip holds each head's log-sum-exp to {limit:g}")
        for line in [*inherited, *notes, *warnings(config, self._runtime)]:
            self.note(line)

    def _unpin_init(self, saved_step: int, has_sound_checkpoint: bool) -> None:
        """A stage that has a checkpoint to go on from no longer needs the one that it began with."""
        config = self.config
        if not config.lora.rank and (has_sound_checkpoint or saved_step >= config.train.steps):
            unpin(config.model.init, config.run.dir)

    def _read_batches(self) -> Iterator[tuple[StepBatch, Anchors]]:
        """The anchors of packed sources need the data too, so they are taken here: a save must work when it is gone."""
        for indices in map(self.timetable.samples_of, self.steps):
            yield self._batcher(len(indices))(self._samples, indices.start), self._samples.anchors(indices.stop)

    def _restore_metrics(self) -> None:
        resumed = self._start.resumed
        if resumed and (note := restore_metrics(resumed.path, Path(self.config.run.dir), self.job.tick)):
            self.note(note)

    def _take_over_folder(self) -> None:
        config, start = self.config, self._start
        if start.resumed and not has_record(start.resumed):
            pin_for_earlier_adapters(Path(config.run.dir))
        self.store.make_room(self.monitor.sound_step)
        write_config(config, replace=True)
        if self._had_metrics:
            self._restore_metrics()
        self._watcher = self._stack.enter_context(Watcher(config, self.done_steps, self.timetable))
        if not config.checkpoint.every:
            unpin(config.model.init, config.run.dir)
        else:
            for warning in filter(None, {pin(path, config.run.dir) for path in start.needed_checkpoints()}):
                self.note(f"warning: {warning}")
        self._reading.close()


@contextmanager
def open_run(config: Config, job: Job, hooks: Hooks) -> Iterator[RunState]:
    with ExitStack() as stack:
        with job.long_phase("starting"):
            run = RunState(config, job, hooks, stack)
        yield run
