"""Runs a function on every rank of a job."""

import os

from ..engine.config.schema import Config
from ..engine.job.placement import Placement
from ..engine.job.supervisor import OnError, run_joined, run_local
from ..engine.plan.fit import check_fit, check_installed
from ..parallel_state.errors import Refusal

MAX_NPROC = 128


def world_size(nproc: int | None) -> int:
    """Returns how many ranks `launch` would run."""
    if place := Placement.from_environment(os.environ):
        if nproc is not None:
            raise Refusal(
                f"--nproc {nproc} starts ranks of its own, but {place.launcher} has started this process as rank "
                f"{place.rank} of {place.world_size}. Leave out --nproc, or run without {place.launcher}."
            )
        return place.world_size
    if nproc is not None and not 1 <= nproc <= MAX_NPROC:
        raise Refusal(f"--nproc {nproc} must be from 1 to {MAX_NPROC}. For several nodes, use torchrun or srun.")
    return nproc or 1


def is_rank_0() -> bool:
    """Under torchrun or srun every rank runs the command, and only the first should print."""
    place = Placement.from_environment(os.environ)
    return not place or place.rank == 0


def checked_world_size(config: Config, nproc: int | None) -> int:
    """Makes all checks that need no running rank, and returns the number of ranks."""
    ranks = world_size(nproc)
    config.parallel.layout(ranks)
    check_fit(config)
    check_installed(config)
    return ranks


def launch(
    main: str,
    config: Config,
    nproc: int | None,
    on_error: OnError = lambda message: None,
    arguments: tuple[object, ...] = (),
) -> bool:
    """Calls `main`, a `module:function` of `(config, job, *arguments)`, on each rank, and waits for all to return.

    Local ranks' first error is raised as a `Failure`. Under torchrun or srun one process shows it, and all exit.
    Before that, rank 0's supervisor gives it to `on_error`. The result tells whether the job was asked to stop.
    """
    ranks = checked_world_size(config, nproc)
    if place := Placement.from_environment(os.environ):
        return run_joined(main, config, place, on_error, arguments)
    return run_local(main, config, ranks, on_error, arguments)
