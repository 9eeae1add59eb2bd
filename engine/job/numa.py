"""Binds each rank to its share of the cores beside its GPU.

Linux gives a thread memory from its own NUMA node, so the pinned buffers that a rank makes later lie there too.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ...parallel_state.layout import even_parts
from .job import Job
from .status import node_name

SYS = Path("/sys")
NODES, CPUS = "devices/system/node", "devices/system/cpu"
ENOUGH_CPUS = 4  # The main thread, NCCL's proxy, the loader and the checkpoint's writer each need one.


class Affinity(NamedTuple):
    """Each rank sends this to the others before it binds itself."""

    host: str
    allowed: frozenset[int]  # Its launcher lets it use these CPUs.
    numa_node: int | None  # Its GPU is on this node.


def bind_near_gpu(job: Job, keep_threads: bool) -> None:
    """All ranks call it together. Ranks that were given the same CPUs divide them; none leaves those it was given."""
    own = Affinity(node_name(), frozenset(os.sched_getaffinity(0)), numa_node_of(pci_address(job.device)))
    affinities = job.from_all(own, Affinity)
    sharers = [rank for rank, each in enumerate(affinities) if (each.host, each.allowed) == (own.host, own.allowed)]
    cpus = share_cpus(own.allowed, [affinities[rank].numa_node for rank in sharers])[sharers.index(job.rank)]
    for thread in psutil.Process().threads():  # CUDA and gloo have started some. Later ones inherit the mask.
        with suppress(OSError):  # The thread has ended, or a sandbox forbids binding.
            os.sched_setaffinity(thread.id, cpus)
    if not keep_threads:
        torch.set_num_threads(min(torch.get_num_threads(), len(cpus)))


def share_cpus(allowed: frozenset[int], gpu_nodes: Sequence[int | None]) -> list[frozenset[int]]:
    """Gives each rank its cores, from the NUMA node of its GPU."""
    homes = [_nearest_node(node, allowed) for node in gpu_nodes]
    shares = [allowed] * len(homes)
    for home in set(homes) - {None}:
        near, ranks = cpus_of(home) & allowed, [rank for rank, own in enumerate(homes) if own == home]
        cpus_each, cores = len(near) / len(ranks), _physical_cores(near)
        if cpus_each < min(ENOUGH_CPUS, len(allowed) / len(homes)):  # Far cores are better than too few.
            continue
        for rank, part in zip(ranks, even_parts(range(len(cores)), len(ranks)), strict=True):
            own = frozenset(cpu for core in part for cpu in cores[core])
            shares[rank] = own if cpus_each >= ENOUGH_CPUS and len(cores) >= len(ranks) else near
    return shares


def pci_address(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def numa_node_of(address: str) -> int | None:
    """Returns None where the firmware or a virtual machine does not say."""
    text = _read(f"bus/pci/devices/{address}/numa_node")
    return int(text) if text.isdecimal() else None


def cpus_of(node: int | None) -> frozenset[int]:
    return frozenset(_numbers(_read(f"{NODES}/node{node}/cpulist")))


def _nearest_node(node: int | None, allowed: frozenset[int]) -> int | None:
    """Returns the GPU's node, or the nearest with an allowed CPU, since Slurm may give only part of a socket."""
    if cpus_of(node) & allowed:
        return node
    distances = zip(
        map(int, _read(f"{NODES}/node{node}/distance").split()), _numbers(_read(f"{NODES}/online")), strict=False
    )
    return next((other for _, other in sorted(distances) if cpus_of(other) & allowed), None)


def _physical_cores(cpus: Collection[int]) -> list[list[int]]:
    """Groups the hardware threads by core, so that no two ranks compete for one."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(cpus):
        cores.setdefault(_read(f"{CPUS}/cpu{cpu}/topology/thread_siblings_list") or str(cpu), []).append(cpu)
    return list(cores.values())


def _numbers(spans: str) -> list[int]:
    """Reads `0-2,8` as 0, 1, 2 and 8."""
    ends = [span.split("-") for span in spans.split(",") if span]
    return [number for span in ends for number in range(int(span[0]), int(span[-1]) + 1)]


def _read(name: str) -> str:
    with suppress(OSError):
        return (SYS / name).read_text().strip()
    return ""
