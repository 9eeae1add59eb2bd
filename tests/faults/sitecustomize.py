"""Faults for the ranks of a test's Slurm job, which has this folder in its PYTHONPATH and names them in variables."""

import errno
import os
import sys
import time
from pathlib import Path


def break_matmuls():
    import torch

    mm = torch.mm
    torch.mm = lambda a, b: mm(a, b) + 1


def hold_at(held_step, start):
    """After this step each rank shows its pid and waits to be stopped, so that no test races with the run."""
    from ithaca.engine.training.state import RunState

    record = RunState.record

    def record_and_hold(run, metrics):
        record(run, metrics)
        if metrics["step"] == held_step:
            run.store.wait()
            Path(run.config.run.dir, f"held-{start}-{os.environ['RANK']}-{os.getpid()}").touch()
            while not run.job.stop_requested:
                time.sleep(0.05)

    RunState.record = record_and_hold


def refuse_the_other_nodes_address(event, arguments):
    """A real node cannot listen on another's address. On loopback it could."""
    own = "127.0.0." + os.environ["SLURMD_NODENAME"].removeprefix("n") if event == "socket.bind" else None
    if own and isinstance(arguments[1], tuple) and arguments[1][0] != own:
        raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))


if "TEST_OWN_ADDRESSES_ONLY" in os.environ:
    sys.addaudithook(refuse_the_other_nodes_address)
if "ithaca.engine.job.rank" in sys.orig_argv:
    start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if os.environ.get("TEST_BROKEN_NODE") == os.environ["SLURMD_NODENAME"]:
        break_matmuls()
    elif steps := os.environ.get("TEST_HOLD_AT", "").split()[start:]:
        hold_at(int(steps[0]), start)
