"""For a rank that a user's own program runs: it has no supervisor to start it, or to pass signals on."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
import torch.distributed as dist

from ...parallel_state.errors import Refusal
from ..config.run import RunConfig
from .heartbeat import SAME_CTRL_C_S, STOP_SIGNALS, STOPPING
from .job import Job
from .placement import Placement
from .rendezvous import backstop_for, choose_device, steer_gloo, take_gpu
from .report import say


def join_job(wanted_device: str, settings: RunConfig) -> Job:
    """With the program's process group, or else a new one, which stays for later runs of this process."""
    has_group, backstop = dist.is_initialized(), backstop_for(settings)
    rank, size = (dist.get_rank(), dist.get_world_size()) if has_group else (0, 1)
    on_one_node = Placement(rank=rank, world_size=size, local_rank=rank, local_world_size=size)
    place = Placement.from_environment(os.environ) or on_one_node
    if has_group and wanted_device == "auto" and "nccl" not in dist.get_backend_config():
        wanted_device = "cpu"
    device = choose_device(wanted_device, place, torch.cuda.device_count(), settings.share_gpus)
    if device.type == "cuda":
        take_gpu(device, settings.share_gpus)
    if not has_group:
        backend, store = "nccl" if device.type == "cuda" else "gloo", _prepare_meeting(place)
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size, timeout=backstop)
        atexit.register(_leave)
    return Job(device, local_world_size=place.local_world_size, backstop=backstop)


def _prepare_meeting(place: Placement) -> dist.Store | None:
    """None stands for the store at MASTER_ADDR."""
    if place.world_size > 1 and not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise Refusal(
            f"This process is rank {place.rank} of {place.world_size}, but MASTER_ADDR and MASTER_PORT do not say "
            "where rank 0 is. Set them, or start the program with torchrun."
        )
    if place.on_one_node:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    else:
        steer_gloo(os.environ["MASTER_ADDR"])
    return dist.HashStore() if place.world_size == 1 else None


def _leave() -> None:
    """After an uncaught error the peers may be inside a collective, and NCCL would wait for them."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


@contextmanager
def stop_on_signals(job: Job) -> Iterator[None]:
    """The signals that stop `ithaca train` ask this job to stop. Python gives signals to the main thread alone."""
    first_ctrl_c: float | None = None

    def handle(number: int, _: object) -> None:
        nonlocal first_ctrl_c
        job.request_stop()
        if number != signal.SIGINT:
            return
        if first_ctrl_c is None:
            first_ctrl_c = time.monotonic()
            if job.rank == 0:
                with suppress(RuntimeError):  # The signal may have interrupted a write to the same stream.
                    say(STOPPING)
        elif time.monotonic() - first_ctrl_c > SAME_CTRL_C_S:
            raise KeyboardInterrupt

    with ExitStack() as previous:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            previous.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
        yield
