"""Collects the versions, devices and topology that one rank sees."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch
from torch.cuda import nccl

from ...models.ops.libraries import cudnn_version
from ..job.numa import cpus_of, numa_node_of, pci_address
from ..job.status import node_name
from ..plan.hardware import host_memory_bytes
from .facts import Machine

PACKAGES = (
    *("ithaca", "torch", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "transformer-engine", "torchao"),
    *("fla-core", "bitsandbytes", "apex", "transformers", "megatron-core"),
)
RDMA = Path("/sys/class/infiniband")


def describe_machine(device: torch.device) -> Machine:
    name, memory, place = _found(r"model name\s*:\s*(.*)", Path("/proc/cpuinfo")) or platform.machine(), None, ""
    near_cores: frozenset[int] = frozenset()
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        name, memory = gpu.name, gpu.total_memory
        place = pci_address(device)
        if (numa_node := numa_node_of(place)) is not None:
            place, near_cores = f"{place}, NUMA node {numa_node}", cpus_of(numa_node)
    return Machine(
        node=node_name(),
        versions=_versions(device),
        device_type=device.type,
        device_name=name,
        memory_bytes=memory,
        host_memory_bytes=host_memory_bytes(),
        cores=frozenset(os.sched_getaffinity(0)),
        threads=torch.get_num_threads(),
        place=place,
        near_cores=near_cores,
        adapters=rdma_ports(RDMA),
    )


def rdma_ports(root: Path) -> tuple[str, ...]:
    """Describes each port, as in `mlx5_0:1 InfiniBand 400 Gb/sec ACTIVE`."""
    fields = {"link_layer": r"(\w+)", "rate": r"([\d.]+ \S+)", "state": r": (\w+)"}
    return tuple(
        " ".join([f"{port.parts[-3]}:{port.name}", *(_found(pattern, port / name) for name, pattern in fields.items())])
        for port in sorted(root.glob("*/ports/*"))
    )


def _versions(device: torch.device) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if device.type == "cuda":
        found |= {
            "driver": _found(r"NVRM version:.*?\s(\d+\.\d[\d.]*)\s", Path("/proc/driver/nvidia/version")) or "unknown",
            "CUDA": str(torch.version.cuda),
            "cuDNN": str(cudnn_version() or "none that torch can use"),
            "NCCL": ".".join(map(str, nccl.version())),
        }
    return found


def _found(pattern: str, path: Path) -> str:
    with suppress(OSError):
        if match := re.search(pattern, path.read_text(errors="replace")):
            return match[1]
    return ""
