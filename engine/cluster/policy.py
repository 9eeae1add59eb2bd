"""Decides whether a job goes on after a start has ended. It is a pure function of what the keeper saw."""

from dataclasses import dataclass, field

from ...parallel_state.errors import Refusal
from ..job.status import Status


@dataclass(frozen=True)
class Ending:
    exit_code: int  # This is srun's exit code.
    statuses: dict[str, set[str]] = field(default_factory=dict)  # It maps each status to the nodes that gave it.
    saved: bool = False  # This start left a new checkpoint.
    out_of_time: bool = False  # The time limit came before the ranks had left.
    nodes: int = 1


@dataclass(frozen=True)
class History:
    """A job remembers this between its starts."""

    restarts: int = 0  # They count from the last new checkpoint.
    has_saved: bool = False


@dataclass(frozen=True)
class Decision:
    reason: str
    exit_code: int = 1  # Only a finished run gets 0, since that lets chained jobs start.
    requeue: History | None = None
    exclude: frozenset[str] = frozenset()


def decide(ending: Ending, history: History, max_restarts: int, saves: bool) -> Decision:
    statuses, unfit = ending.statuses, frozenset(ending.statuses.get(Status.UNFIT, ()))
    if ending.saved:
        history = History(has_saved=True)
    if Status.FINISHED in statuses and (ending.exit_code == 0 or saves):  # A crash after the last save undoes nothing.
        return Decision("the run is done", exit_code=0)
    if Status.DIVERGED in statuses:
        return Decision("the gradient guard stopped the run, and would again")
    # A missing GPU or mount is a refusal too. The config is sound if it has trained before, or works on other nodes.
    config_is_sound = history.has_saved or 0 < len(unfit) < ending.nodes
    if (Status.REFUSED in statuses or ending.exit_code == Refusal.exit_code) and not config_is_sound:
        return Decision("the input was refused, and a retry would not help", Refusal.exit_code)
    if Status.PAUSED in statuses:
        if not saves:
            return Decision("the run was stopped, and with checkpoint.every=0 it has nothing to resume from")
        return Decision("the run was saved and stopped", requeue=history)
    if ending.exit_code == 0 and not ending.out_of_time:
        return Decision("the command ended with no status from `ithaca train`; it must run that, and see run.dir")
    cause = "the time ran out" if ending.out_of_time else f"the ranks failed with exit code {ending.exit_code}"
    if not unfit and not ending.out_of_time and len(trying := statuses.get(Status.TRYING, ())) == 1:
        unfit = frozenset(trying)  # With several such nodes, one's crash may have killed the others.
    if unfit:
        cause = f"{', '.join(sorted(unfit))} failed the start-up check"
    if history.restarts >= max_restarts:
        return Decision(f"{cause}, after {history.restarts} restarts without a new checkpoint (slurm.max_restarts)")
    again = History(history.restarts + 1, history.has_saved)
    # Several nodes that all fail at once have a setting in common, not a defect.
    exclude = unfit if len(unfit) < ending.nodes or ending.nodes == 1 else frozenset()
    return Decision(f"{cause}; restart {again.restarts} of {max_restarts}", requeue=again, exclude=exclude)
