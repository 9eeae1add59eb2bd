"""Resolves every `auto` of a config for the machine at hand, the same way on all ranks."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ...models.attention.kernels import choose_kernel
from ...models.contracts import check_contracts
from ...models.delta.kernels import Chunked
from ...models.execution import Execution
from ...models.ffn.experts import experts_in
from ...parallel_state.errors import Refusal
from ...parallel_state.manager import ProcessGroupManager
from ...parallel_state.torch_private import cpp_compiler_found, cpu_computes_bf16
from ...parallel_state.warm_up import warm_up
from ..config.schema import Config
from ..job.job import Job
from ..job.nccl import configure_nccl, ranks_per_gpu
from ..job.report import say
from ..job.status import Status, node_name, tell_keeper
from ..optim.on_matrices import owner_groups
from ..plan.estimate import Cluster, Plan, plan_for
from ..plan.hardware import GIB, host_memory_bytes, load_hardware
from .backends import Backends, choose_backends, needs_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Runtime:
    plan: Plan
    execution: Execution
    backends: Backends

    @classmethod
    def of(cls, plan: Plan, groups: ProcessGroupManager) -> "Runtime":
        config, device, dtype = plan.config, groups.device, DTYPES[plan.config.train.dtype]
        if plan.work.device == device.type:
            head_groups = plan.memory.head_groups if plan.memory.recompute_layers else plan.work.sp_overlap
            backends = choose_backends(config, device, dtype, device.type == "cuda", head_groups)
        else:  # A CPU plays a GPU's rank, without its libraries.
            backends = Backends(choose_kernel("auto", needs_of(config, device, dtype)))
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)  # The references of the self-tests are no part of the run.
        execution = Execution(
            memory=plan.memory,
            groups=groups,
            dtype=dtype,
            kernel=backends.attention,
            delta_kernel=backends.linear_attention or Chunked(),
            ring_mode=config.parallel.ring_mode,
            sp_overlap=plan.work.sp_overlap,
            compile=config.train.compile is True,
            fp8=backends.fp8,
            norm=backends.norm,
            plays_gpu=plan.work.device == "cuda",
        )
        return cls(plan, execution, backends)

    @property
    def dtype(self) -> str:
        return self.plan.config.train.dtype

    @property
    def groups(self) -> ProcessGroupManager:
        return self.execution.groups


def start_runtime(config: Config, job: Job) -> Runtime:
    """Builds the process groups and resolves the config. All ranks call it together."""
    # A caller that made its own `Job` has not done this.
    configure_nccl(job, deterministic=config.train.deterministic, share_gpus=config.run.share_gpus)
    plan = plan_for(config, cluster_of(job, ranks_per_gpu(job, config.run.share_gpus)))
    if plan.config.train.compile:
        _check_compilers(job)
    if config.train.deterministic:
        be_deterministic()
    check_contracts(config.model.spec, config.loss.terms.values(), job.device, DTYPES[plan.config.train.dtype])
    groups = ProcessGroupManager(plan.layout, job.device, job.backstop, bool(experts_in(config.model.spec)))
    mixers = [layer.mixer for layer in config.model.spec.kinds]
    warm_up(
        groups,
        ring_modes={mixer.ring_mode(config.parallel.ring_mode) for mixer in mixers},
        uneven_tp=any(len(mixer.heads.kv) % plan.layout.tp for mixer in mixers),
        tied=config.model.tie_word_embeddings,
        interleaved=config.parallel.pp_interleave > 1,
        matrix_owners=owner_groups(config.optimizer, config.trained_params().values(), groups),
    )
    runtime = Runtime.of(plan, groups)
    _report_passed_over(runtime.backends, job)
    return runtime


def _check_compilers(job: Job) -> None:
    """No rank leaves before all have spoken, so the keeper can tell one bad node from a want that they share."""
    if problem := compiler_problem(job.device):
        tell_keeper(Status.UNFIT)
    if first := next(filter(None, job.from_all(problem and f"on {node_name()}, {problem}")), None):
        raise Refusal(first)


def compiler_problem(device: torch.device) -> str | None:
    """Triton builds a stub in C at its first launch, and many a GPU node has no compiler."""
    way_out = "or set train.compile=false."
    if device.type == "cpu":
        return None if cpp_compiler_found() else f"train.compile=true needs a C++ compiler. Install g++, {way_out}"
    try:
        torch.compile(lambda x: x + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # Its errors have no public class.
        cause = str(error).strip().partition("\n")[0][:300]
        return f"train.compile cannot work on {device}: {cause}. Install Triton, gcc and Python's headers, {way_out}"
    return None


def be_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # pyright: ignore[reportAttributeAccessIssue]


def computes_bf16(device: torch.device) -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else cpu_computes_bf16()


def _report_passed_over(backends: Backends, job: Job) -> None:
    """Ranks need not use the same kernel, since any that passed its self-test gives the same result."""
    by_rank = job.from_all(backends.passed_over)
    if job.rank == 0 and (ranks := [rank for rank, problems in enumerate(by_rank) if problems]):
        first = f"On rank {ranks[0]}: {' '.join(by_rank[ranks[0]])}"
        say(f"warning: {len(ranks)} of {job.world_size} ranks pass over a kernel. {first}")


def cluster_of(job: Job, gpu_sharers: int) -> Cluster:
    """Takes each machine to be as poor as the poorest. Typical rates do, as they only rank the memory options."""
    device, on_gpu = job.device, job.device.type == "cuda"
    own = [
        computes_bf16(device),
        torch.cuda.get_device_properties(device).total_memory // gpu_sharers if on_gpu else 0,
        host_memory_bytes() // job.local_world_size,
        job.local_world_size,
    ]
    poorest = torch.tensor(own)
    dist.all_reduce(poorest, dist.ReduceOp.MIN, job.host_group)
    native_bf16, device_bytes, host_bytes, ranks_per_node = poorest.tolist()
    typical = load_hardware("h100" if on_gpu else "cpu")
    found = {
        "memory_gib": device_bytes / GIB if on_gpu else None,
        "host_memory_gib": host_bytes * ranks_per_node / GIB,
        "bf16_tflops": (typical.bf16_tflops if on_gpu else typical.fp32_tflops) if native_bf16 else None,
    }
    return Cluster(typical.model_copy(update=found), job.world_size, ranks_per_node)
