"""Turns an out-of-memory error into a message that says what to change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...parallel_state.errors import Refusal
from ..config.schema import Config
from ..plan.estimate import Plan, changed, options
from ..plan.report import memory_text, overrides, size_text
from .setup import Runtime

# The words of CUDA, NCCL, cuBLAS and torch's CPU allocator. Only torch's CUDA allocator has an exception of its own.
_WORDS = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|DefaultCPUAllocator: |std::bad_alloc")
WORTHWHILE = 0.9  # A change is suggested if it leaves at most this share of the tensors.


@contextmanager
def explained_out_of_memory(config: Config, runtime: Runtime) -> Iterator[None]:
    """Running out of memory becomes a `Refusal`, since the same job would fail again."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (cause := _out_of_memory(error)):
            raise
        plan, said = runtime.plan, ". ".join(str(cause).strip().partition("\n")[0].split(". ")[:3])
        raise Refusal(
            f"rank {runtime.groups.rank} ran out of memory: {said.rstrip('.') or type(cause).__name__}.\n"
            f"The estimate for {plan.layout} with memory.mode={memory_text(plan)} was {size_text(plan.peak.bytes)} "
            f"of {size_text(plan.usable_bytes)} usable. {_advice(config, plan)}"
        ) from None


def _out_of_memory(error: BaseException | None) -> BaseException | None:
    """A pipeline stage wraps the error in one of its own."""
    while error and not (isinstance(error, torch.OutOfMemoryError | MemoryError) or _WORDS.search(str(error))):
        error = error.__cause__
    return error


def _advice(config: Config, plan: Plan) -> str:
    free = changed(plan.config, memory=dict.fromkeys(config.memory.model_dump()) | {"mode": "auto"})
    others = [
        Plan(option, plan.layout, memory, plan.cluster) for option, memory in options(free, plan.cluster.hardware)
    ]
    smaller = [other for other in others if other.peak.tensor_bytes <= WORTHWHILE * plan.peak.tensor_bytes]
    ways = []
    if smaller:
        other = min(smaller, key=lambda other: (max(1, other.load), other.step_s))
        ways.append(f"set {' '.join(overrides(other, config))} (estimated at {size_text(other.peak.bytes)})")
    if plan.work.shape.rows > 1:
        ways.append(f"lower train.micro_batch={config.train.micro_batch}")
    ways += ["use more ranks with a higher parallel.sp or parallel.tp", f"lower data.seq_len={config.data.seq_len}"]
    return (
        f"To need less, {'; or '.join(ways)}. `ithaca plan CONFIG --ranks {plan.cluster.ranks} --search` ranks the "
        "layouts that fit. Check too that no other process holds this memory."
    )
