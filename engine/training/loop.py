"""The training loop."""

from collections.abc import Generator

from ..config.schema import Config
from ..job.job import Job
from ..runtime.statistics import first_not_finite
from ..watch.metrics_file import Metrics
from .endings import finish, observe_loss, save_and_raise_fault, stop_if_diverged
from .hooks import Hooks
from .state import Report, RunState, open_run


def train(config: Config, job: Job) -> None:
    """Trains to the end, or until asked to stop, from the run's last checkpoint if it has one. All ranks call it."""
    with open_run(config, job, Hooks()) as run:
        for _ in steps(run):
            pass


def steps(run: RunState) -> Generator[Metrics, None, None]:
    """Yields each step's metrics after its update, and before it is logged and saved."""
    step = run.done_steps
    if run.scoring.was_missed(step):
        run.score(step)  # A stop waits for the next step, or scoring that outlasts a job would hold the run for good.
    run.hooks.agree()
    run.stopwatch.lap()
    while step < run.last_step and not run.hooks.agreed.stop:
        step += 1
        with run.watching(step):
            metrics = _take_step(run, step)
            with run.stopwatch.paused():
                yield metrics
                run.hooks.agree()
            run.record(metrics)
            stop_if_diverged(run, step)
            run.store.poll()
            if run.hooks.agreed.stop or run.hooks.agreed.save or step == run.last_step or run.store.due(step):
                run.save(step)
        if run.scoring.due(step) and run.hooks.agreed.stop:
            run.scoring.leave_out(step, "the run is stopping.")
        elif run.scoring.due(step):
            run.hooks.ask(stop=run.score(step))
            run.hooks.agree()
    finish(run, step)


def _take_step(run: RunState, step: int) -> Metrics:
    if step < run.last_step:  # The last save holds nothing up.
        run.store.look_ahead(step)
    batch, anchors = run.next_batch(step)
    totals = run.trainer.compute_gradients(batch, run.report)
    reported = Report(*totals.highest)
    if not reported.fault:
        totals = run.hook_gradients(step, totals)
    if reported.fault or run.hooks.agreed.failed:  # Some rank's gradients may be wrong, so this step does not count.
        save_and_raise_fault(run, step - 1)
    lr = run.timetable.rate(step)
    run.allow_for_smaller_batch(step)
    observe_loss(run, step, totals, lr)
    run.accept(step, anchors)
    skip_reason = run.guard.skip_reason(totals.loss, totals.grad_norm)
    by_layer = run.layer_statistics(batch) if batch.by_layer or skip_reason else {}
    if skip_reason:
        run.note("; ".join(filter(None, [f"step {step} skipped: {skip_reason}", first_not_finite(by_layer)])))
    else:
        run.trainer.update(lr, totals.grad_norm)
        by_layer |= run.trainer.update_statistics()
    run.hooks.ask(stop=bool(reported.stop), save=bool(reported.save_overdue))
    valid = run.validate(step) if run.validation.due(step) else {}
    return run.metrics(step, totals, lr, bool(skip_reason)) | valid | by_layer
