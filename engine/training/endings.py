"""How a run ends: as planned, on a fault, or diverged. All ranks call these together."""

from ...parallel_state.errors import Failure
from ..job.status import Status, tell_keeper
from ..runtime.trainer import Totals
from ..watch.divergence import FEW_STEPS
from .run_folder import nothing_to_do
from .state import RunState

_SPARED = "Pruning spares the last sound checkpoint."


def observe_loss(run: RunState, step: int, totals: Totals, rate: float) -> None:
    config, monitor = run.config, run.monitor
    if totals.targets:
        patience, shuffled = config.optimizer.divergence_steps, config.data.shuffle
        monitor.observe(step, totals.loss, totals.grad_norm, rate, patience, shuffled)
        if monitor.high_steps == FEW_STEPS:
            run.note(f"warning: {monitor.symptom}. {_SPARED}")
    if step == run.last_step and monitor.doubt and not monitor.in_trouble:
        run.note(f"warning: {monitor.doubt}. {_SPARED}")


def stop_if_diverged(run: RunState, step: int) -> None:
    try:
        run.guard.check(step, run.steps)
    except Failure as skips:
        # Skipped steps leave the weights as they were, so weights that still give a sound loss are worth saving.
        saves = run.trainer.optimizer.updates and run.guard.skipped_in_a_row < step and not run.monitor.in_trouble
        if saves:
            run.save(step)
        reason = f"{skips} {_saved(run, step)}" if saves else str(skips)
    else:
        if not (alarm := run.monitor.alarm(run.config.optimizer.divergence_steps, step == run.config.train.steps)):
            return
        reason = (
            f"The run has diverged: at step {step}, {alarm}. The usual remedies are a lower optimizer.lr and "
            "data.skip_samples; optimizer.divergence_steps=0 turns this alarm off."
        )
    tell_keeper(Status.DIVERGED)
    raise Failure(f"{reason}\n{run.way_back()}")


def save_and_raise_fault(run: RunState, step: int) -> None:
    """Returns once `step` is on disk, unless a rank has met a fault."""
    if step > run.done_steps:
        run.save(step)
    run.store.wait()
    run.raise_faults(_saved(run, step))


def _saved(run: RunState, step: int) -> str:
    if not run.config.checkpoint.every:
        return "Nothing is saved, since checkpoint.every is 0."
    return f"Step {step} is saved." if step else "No step was trained."


def finish(run: RunState, step: int) -> None:
    with run.job.long_phase("saving"):
        save_and_raise_fault(run, step)
    run.note(_last_line(run, step))
    if run.job.rank == 0 and step < run.last_step:
        tell_keeper(Status.PAUSED)
    elif run.job.rank == 0 and not run.config._hands_over:  # A job is done only with its last stage.
        tell_keeper(Status.FINISHED)


def _last_line(run: RunState, step: int) -> str:
    config = run.config
    if step == run.done_steps:
        return nothing_to_do(config, step) if step >= run.last_step else f"Stopped before step {step + 1}."
    if not config.checkpoint.every:
        return f"Ended after step {step}. Nothing is saved, since checkpoint.every is 0."
    if step < config.train.steps:
        again = "Train again without run.stop_at_step" if step == run.last_step else "Run the same command"
        return f"Saved and stopped after step {step}. {again} to go on."
    return f"Finished {step} steps. The checkpoints are in {config.saves_in}."
