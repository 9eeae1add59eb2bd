"""How a rank meets its peers, takes its device, and leaves."""

import os
import socket
from contextlib import suppress
from datetime import timedelta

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
from .process import Orders
from .status import Status, tell_keeper, trying_device
from .wire import Wire, interface_towards


def join(orders: Orders, wire: Wire, heartbeat: Heartbeat) -> Job:
    place, run = orders.place, orders.config.run
    backstop = backstop_for(run)
    if orders.store:
        store = _network_store(orders.store, orders.store_fd, backstop)
        steer_gloo(orders.store.host)
    else:
        store = dist.FileStore(f"/proc/self/fd/{orders.store_fd}", -1)
        store.set_timeout(backstop)
    with trying_device():
        device = choose_device(orders.config.train.device, place, torch.cuda.device_count(), run.share_gpus)
        if device.type == "cuda":
            take_gpu(device, run.share_gpus)
    store.add("gpus", int(device.type == "cuda"))
    _meet(store, "chosen", place.world_size)
    if device.type == "cpu" and store.add("gpus", 0):
        tell_keeper(Status.UNFIT)
        raise Failure(
            f"train.device=auto found no GPU on rank {place.rank} ({os.uname().nodename}), but other ranks have one. "
            "Check the nodes' GPUs, or set train.device."
        )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size, timeout=backstop)
    job = Job(device, local_world_size=place.local_world_size, backstop=backstop, heartbeat=heartbeat)
    answer_requests(wire, place.rank)
    if device.type == "cuda":
        bind_near_gpu(job, keep_threads=orders.threads_are_given)
    configure_nccl(orders.config, job)
    return job


def backstop_for(settings: RunConfig) -> timedelta:
    return timedelta(seconds=2 * max(settings.timeout_s, settings.long_timeout_s) + 60)


def leave(job: Job) -> None:
    """Closing a connection that a peer still reads aborts the peer, so all ranks finish first."""
    job.beat()
    dist.barrier(job.host_group)
    with job.long_phase("leaving"):
        dist.destroy_process_group()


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
    if interface := interface_towards(master):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _meet(store: dist.Store, name: str, world_size: int) -> None:
    if store.add(name, 1) == world_size:
        store.set(f"all {name}", "")
    store.wait([f"all {name}"])
