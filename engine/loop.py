"""The training loop."""

from contextlib import ExitStack, nullcontext

from .cluster.health import check_health
from .config.schema import Config
from .job.job import Job
from .job.keeper_words import Word, is_kept, on_failure_tell, tell_keeper
from .run import Report, Run
from .schedule import learning_rate


def train(config: Config, job: Job) -> None:
    """Train to the end, or until asked to stop, from the run's last checkpoint if it has one. All ranks call it."""
    with ExitStack() as stack:
        with job.long_phase("starting"):
            if is_kept():
                check_health(job)
            run = Run(config, job, stack)
        step = run.done_steps
        for step in run.steps:
            patience = job.long_phase("the first step") if step == run.steps[0] else nullcontext()
            with patience, run.profiler.step(step, run.stopwatch):
                if _take_step(run, step):
                    break
        with job.long_phase("saving"):
            run.store.wait()
        run.note(_last_words(run, step))
        if job.rank == 0:
            tell_keeper(Word.FINISHED if step >= run.last_step else Word.PAUSED)


def _take_step(run: Run, step: int) -> bool:
    """True if the ranks have agreed to stop after it."""
    if step < run.last_step:  # the last save holds nothing up
        run.store.look_ahead(step, run.trainer.state_pieces)
    totals = run.trainer.compute_gradients(run.next_batch(), run.report)
    agreed = Report(*totals.highest)
    lr = learning_rate(run.config.optimizer, step, run.config.train.steps)
    if objection := run.guard.objection(totals.loss, totals.grad_norm):
        run.note(f"step {step} skipped: {objection}")
    else:
        run.trainer.update(lr, totals.grad_norm)
    valid = run.validate(step) if run.validation.due(step) else {}
    stop = bool(agreed.stop) or valid is None
    run.record(step, totals, lr, bool(objection), valid)
    with on_failure_tell(Word.DIVERGED):
        run.guard.check(step)
    run.store.poll()
    if stop or agreed.save_overdue or step == run.last_step or run.store.due(step):
        run.save(step)
    return stop


def _last_words(run: Run, step: int) -> str:
    config = run.config
    if step == run.done_steps:
        limit = "train.steps" if step >= config.train.steps else "run.stop_at_step"
        return f"Nothing to do: {config.run.dir} is at step {step}. Raise {limit} to go on, or choose another run.dir."
    if not config.checkpoint.every:
        return f"Ended after step {step}. Nothing is saved, since checkpoint.every is 0."
    if step < config.train.steps:
        again = "Train again without run.stop_at_step" if step == run.last_step else "Run the same command"
        return f"Saved and stopped after step {step}. {again} to go on."
    return f"Finished {step} steps. The checkpoints are in {config.run.dir}."
