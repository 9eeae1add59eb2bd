"""Settles every `auto` of a config for the machine at hand, the same way on all ranks."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from ..models.attention.kernels import fastest_kernel
from ..models.block import Execution
from ..parallel_state.errors import Refusal
from ..parallel_state.manager import ProcessGroupManager
from ..parallel_state.torch_private import cpp_compiler_found, cpu_computes_bf16
from .config.schema import Config
from .fit import check_fit
from .job.job import Job
from .memory import choose_mode, savings_for

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Choices:
    dtype: str
    mode: str
    capacity: int  # the bytes that the poorest rank may use
    execution: Execution

    @property
    def groups(self) -> ProcessGroupManager:
        return self.execution.groups


def choose(config: Config, job: Job) -> Choices:
    """Build the process groups and settle the choices. All ranks call it together."""
    check_fit(config)
    layout, device, train = config.parallel.layout(job.world_size), job.device, config.train
    poorest = torch.tensor([_computes_bf16(device), _capacity(job)])
    dist.all_reduce(poorest, dist.ReduceOp.MIN, job.host_group)
    native_bf16, capacity = poorest.tolist()
    dtype = train.dtype if train.dtype != "auto" else "bf16" if native_bf16 else "fp32"
    compiles = device.type == "cuda" if train.compile == "auto" else train.compile
    if compiles and device.type == "cpu" and not cpp_compiler_found():
        raise Refusal("train.compile=true needs a C++ compiler on a CPU. Install g++, or set train.compile=false.")
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # pyright: ignore[reportAttributeAccessIssue]
    mode = choose_mode(config, layout, device.type, DTYPES[dtype].itemsize, capacity)
    execution = Execution(
        savings=savings_for(config, mode, device.type),
        groups=ProcessGroupManager(layout, device, job.backstop),
        kernel=fastest_kernel(device, DTYPES[dtype], config.model.head_size),
        ring_mode=config.parallel.ring_mode,
        compile=compiles,
    )
    return Choices(dtype, mode, capacity, execution)


def _computes_bf16(device: torch.device) -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else cpu_computes_bf16()


def _capacity(job: Job) -> int:
    if job.device.type == "cuda":
        return torch.cuda.get_device_properties(job.device).total_memory
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # no container, or one without a limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory // job.local_world_size
