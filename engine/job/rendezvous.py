"""Connects a rank to its peers and gives it a device, under a supervisor or in a user's own program."""

import atexit
import os
import socket
import sys
import threading
from contextlib import suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from ...parallel_state.errors import Failure, Refusal
from ..config.run import RunConfig
from .flight_record import answer_requests
from .heartbeat import Heartbeat
from .job import Job
from .meeting import StoreAddress
from .nccl import configure_nccl
from .numa import bind_near_gpu
from .placement import Placement
from .process import RankSpec
from .status import Status, tell_keeper, trying_device
from .wire import Wire

FULL_MESH_RANKS = 512  # Beyond this, gloo connects two ranks only when they first talk. Most pairs never do.


def join(spec: RankSpec, wire: Wire, heartbeat: Heartbeat) -> Job:
    place, run = spec.place, spec.config.run
    backstop = _backstop(run)
    if spec.store:
        store = _network_store(spec.store, spec.store_fd, backstop)
        steer_gloo(spec.store.host)
    else:
        store = dist.FileStore(f"/proc/self/fd/{spec.store_fd}", -1)
        store.set_timeout(backstop)
    with trying_device():
        device = _take_device(spec.config.train.device, place, run.share_gpus)
    store.add("gpus", int(device.type == "cuda"))
    if store.add("chosen", 1) == place.world_size:  # The last rank to choose releases all.
        store.set("all chosen", "")
    store.wait(["all chosen"])
    if device.type == "cpu" and store.add("gpus", 0):
        tell_keeper(Status.UNFIT)
        raise Failure(
            f"train.device=auto found no GPU on rank {place.rank} ({os.uname().nodename}), but other ranks have one. "
            "Check the nodes' GPUs, or set train.device."
        )
    _init_process_group(device, store, place, backstop)
    job = Job(device, local_world_size=place.local_world_size, backstop=backstop, heartbeat=heartbeat)
    threading.Thread(target=answer_requests, args=(wire, place.rank), name="flight record", daemon=True).start()
    if device.type == "cuda":
        bind_near_gpu(job, keep_threads=spec.threads_are_given)
    configure_nccl(job, deterministic=spec.config.train.deterministic, share_gpus=run.share_gpus)
    return job


def join_unsupervised(wanted_device: str, settings: RunConfig) -> Job:
    """Uses the program's process group, or else makes one, which stays for later runs of this process."""
    has_group, backstop = dist.is_initialized(), _backstop(settings)
    rank, size = (dist.get_rank(), dist.get_world_size()) if has_group else (0, 1)
    on_one_node = Placement(rank=rank, world_size=size, local_rank=rank, local_world_size=size)
    place = Placement.from_environment(os.environ) or on_one_node
    if has_group and wanted_device == "auto" and "nccl" not in dist.get_backend_config():
        wanted_device = "cpu"
    device = _take_device(wanted_device, place, settings.share_gpus)
    if not has_group:
        _init_process_group(device, _prepare_meeting(place), place, backstop)
        atexit.register(_leave_at_exit)
    return Job(device, local_world_size=place.local_world_size, backstop=backstop)


def _init_process_group(device: torch.device, store: dist.Store | None, place: Placement, timeout: timedelta) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if place.world_size > FULL_MESH_RANKS:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size, timeout=timeout)


def _prepare_meeting(place: Placement) -> dist.Store | None:
    """Returns None where torch should use the store at MASTER_ADDR."""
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


def _backstop(settings: RunConfig) -> timedelta:
    return timedelta(seconds=2 * max(settings.timeout_s, settings.long_timeout_s) + 60)


def leave(job: Job) -> None:
    """Closing a connection that a peer still reads aborts the peer, so all ranks finish first."""
    job.beat()
    dist.barrier(job.host_group)
    with job.long_phase("leaving"):
        dist.destroy_process_group()


def _leave_at_exit() -> None:
    """After an uncaught error the peers may be inside a collective, and NCCL would wait for them."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _take_device(wanted: str, place: Placement, share_gpus: bool) -> torch.device:
    device = choose_device(wanted, place, torch.cuda.device_count(), share_gpus)
    if device.type == "cuda":
        take_gpu(device, share_gpus)
    return device


def choose_device(wanted: str, place: Placement, visible_gpus: int, share_gpus: bool = False) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not visible_gpus):
        return torch.device("cpu")
    if not visible_gpus:
        advice = "Check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install a CUDA build of torch"
        raise Refusal(
            f"train.device=cuda, but torch {torch.__version__} sees no GPU. {advice}, or set train.device=cpu."
        )
    return torch.device("cuda", place.gpu_index(visible_gpus, share_gpus))


def take_gpu(device: torch.device, share_gpus: bool) -> None:
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        if share_gpus and "busy or unavailable" in str(error):
            raise Refusal(
                f"run.share_gpus=true, but {device} takes no further process: its compute mode is probably exclusive "
                "(nvidia-smi -q -d COMPUTE). Use CUDA's MPS, or start one rank for each GPU."
            ) from None
        raise


def _network_store(address: StoreAddress, listener: int | None, timeout: timedelta) -> dist.Store:
    store = dist.TCPStore(
        address.host,
        address.port,
        is_master=listener is not None,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener,
    )
    return dist.PrefixStore(address.prefix, store)


def steer_gloo(master: str) -> None:
    """Gloo offers its peers the host name's address, which Debian and Ubuntu map to loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    with suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # This only looks up the route, and sends nothing.
        for interface, addresses in psutil.net_if_addrs().items():
            if probe.getsockname()[0] in (each.address for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
