"""Opens the tasks that a job will score before it starts, and fetches their data for nodes without a network."""

from collections.abc import Callable
from contextlib import closing, suppress
from importlib.util import find_spec

from ...parallel_state.errors import Refusal
from ..config.environment import Environment
from ..config.schema import Config
from ..evaluation.benchmarks import Benchmarks, NeedsNetwork
from ..evaluation.milestones import check_milestones
from ..evaluation.suite import Suite
from ..job.team import Team

Note = Callable[[str], None]


def check_tasks(config: Config, note: Note, trains: bool, is_submitted: bool) -> None:
    """A job that `is_submitted` runs with the hub offline, unless `slurm.environment` says otherwise."""
    if trains:
        check_milestones(config, note)
        if not config.eval.milestones:
            return
    Suite(config, Team(), note)
    if not config.eval.benchmarks:
        return
    if is_submitted and config.slurm.container and not find_spec("lm_eval"):
        note("warning: the harness is not installed here, so the tasks are neither checked nor fetched")
    elif is_submitted and "HF_HUB_OFFLINE" not in Environment.of(config.slurm, config.run.dir).variables:
        _fetch(config, note)
    else:
        _open(config, note, offline=False)


def _fetch(config: Config, note: Note) -> None:
    with suppress(NeedsNetwork):
        return _open(config, note, offline=True)
    _open(config, lambda _: None, offline=False)
    try:
        _open(config, note, offline=True)
    except NeedsNetwork as error:
        raise Refusal(
            f"{error.fault}. It downloads that at every start, and the job runs offline. Leave it out, or, if the "
            "nodes have a network, set slurm.environment.HF_HUB_OFFLINE=0."
        ) from None


def _open(config: Config, note: Note, offline: bool) -> None:
    with closing(Benchmarks(config, Team(), note, offline=offline, is_trial=True)) as benchmarks:
        for line in benchmarks.open():
            note(line)
