"""The training loop."""

from contextlib import ExitStack, nullcontext

from ..config.schema import Config
from ..job.job import Job
from ..job.status import Status, tell_keeper
from ..optim.schedule import learning_rate
from .endings import last_words, observe_loss, save_and_raise_fault, stop_if_diverged
from .run import Report, Run


def train(config: Config, job: Job) -> None:
    """Train to the end, or until asked to stop, from the run's last checkpoint if it has one. All ranks call it."""
    with ExitStack() as stack:
        with job.long_phase("starting"):
            run = Run(config, job, stack)
        step = run.done_steps
        for step in run.steps:
            patience = job.long_phase("the first step") if step == run.steps[0] else nullcontext()
            with patience, run.profiler.step(step, run.stopwatch):
                if _take_step(run, step):
                    break
        with job.long_phase("saving"):
            save_and_raise_fault(run, step)
        run.note(last_words(run, step))
        if job.rank == 0:
            tell_keeper(Status.FINISHED if step >= run.last_step else Status.PAUSED)


def _take_step(run: Run, step: int) -> bool:
    """True if the ranks have agreed to stop after it."""
    if step < run.last_step:  # the last save holds nothing up
        run.store.look_ahead(step, run.trainer.state_pieces)
    batch, anchors = run.next_batch()
    totals = run.trainer.compute_gradients(batch, run.report)
    agreed = Report(*totals.highest)
    if agreed.fault:  # Some rank may have had no data, so this step does not count.
        save_and_raise_fault(run, step - 1)
    lr = learning_rate(run.config.optimizer, step, run.config.train.steps)
    observe_loss(run, step, totals, lr)
    run.accept(step, anchors)
    if skip_reason := run.guard.skip_reason(totals.loss, totals.grad_norm):
        run.note(f"step {step} skipped: {skip_reason}")
    else:
        run.trainer.update(lr, totals.grad_norm)
    valid = run.validate(step) if run.validation.due(step) else {}
    stop = bool(agreed.stop) or valid is None
    run.record(step, totals, lr, bool(skip_reason), valid)
    stop_if_diverged(run, step)
    run.store.poll()
    if stop or agreed.save_overdue or step == run.last_step or run.store.due(step):
        run.save(step)
    return stop
