"""One process plays the worst rank of a job through the real training step, with collectives that send nothing."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np
import torch
import torch.distributed as dist

from ...models.experts.rounds import Counts, Rounds
from ...models.ffn.experts import experts_in
from ...models.mixers.gated_delta import gated_deltas
from ...parallel_state.manager import ProcessGroupManager
from ...parallel_state.pieces import Piece
from ...parallel_state.torch_private import fake_tensors, start_fake_world
from ..config.schema import Config
from ..data import Sample
from ..job.caches import use_private_caches
from ..plan.estimate import Plan, changed
from ..plan.fit import check_installed
from ..plan.peak import peak
from ..runtime.batches import StepBatch
from ..runtime.out_of_memory import explained_out_of_memory
from ..runtime.setup import Runtime
from ..runtime.trainer import Trainer
from ..watch.hardware import peak_memory_bytes
from .tracer import AgreeingPeers, Tracer

TRACED_MICRO_BATCHES = 2  # The second meets the first one's gradients, and no later one differs.
TIMED_MICRO_BATCHES = 4


@dataclass(frozen=True)
class Trace:
    rank: int
    tensor_bytes: int  # It is the device's peak.
    offloaded_bytes: int
    estimated_tensor_bytes: int  # This is the planner's figure for the code that was traced.


@dataclass(frozen=True)
class Measurement:
    rank: int
    device: str
    peak_memory_bytes: int
    compute_s: float  # It covers a whole step, with no traffic and no waiting for other ranks.


def rehearse(plan: Plan) -> Trace | Measurement:
    """Measures on a GPU if the plan is for one, torch sees one and `train.device` allows it. Otherwise it traces."""
    check_installed(plan.config)
    if plan.work.device == "cuda" and plan.config.train.device != "cpu" and torch.cuda.is_available():
        return measure(plan, torch.device("cuda", torch.cuda.current_device()))
    return trace(plan)


def trace(plan: Plan) -> Trace:
    """Runs the step on fake tensors, through the CPU's kernels and collectives, without compiling."""
    as_traced = changed(plan.config, train={"compile": False}, parallel={"sp_overlap": plan.work.sp_overlap})
    uncompiled = replace(plan, config=as_traced)
    tracer = Tracer()
    if plan.work.packs:
        import_module("bitsandbytes")  # It goes first, since the tables that it makes must be real.
    with _one_rank_of(plan, torch.device("cpu")) as groups, fake_tensors():
        trainer = Trainer(plan.config, _runtime(uncompiled, groups, Rounds.fullest_counts))
        state = [piece.data for piece in trainer.optimizer.pieces().values()]
        tracer.add((trainer.weights | trainer.frozen).values())
        tracer.add(held for stage in trainer.stages for held in [*stage.parameters(), *stage.buffers()])
        tracer.add(state, on_host=plan.memory.offload_optimizer)
        with tracer:
            trainer.compute_gradients(_batch(trainer, TRACED_MICRO_BATCHES))
            trainer.update(0.0, 1.0)
    estimate = peak(replace(uncompiled.work, device="fake", narrow_values=False)).tensor_bytes
    return Trace(groups.rank, tracer.device_peak, tracer.host_peak, estimate)


def measure(plan: Plan, device: torch.device) -> Measurement:
    """Runs two steps on real tensors. The first compiles, and the second is measured.

    Those route evenly. With experts, a third adds the peak of the fullest routing.
    """
    on_gpu = device.type == "cuda"
    use_private_caches()
    gc.collect()  # A model and its sharding form cycles, so an earlier rehearsal's would count in the peak.

    def seconds(work: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - started

    with _one_rank_of(plan, device) as groups, ExitStack() as voting:
        routings = [Rounds.even_counts]
        runtime = _runtime(plan, groups, lambda rounds, rank: routings[-1](rounds, rank))
        with explained_out_of_memory(plan.config, runtime):
            # A stage beats before its first forward pass: the vote is over then, and compiled code allows no mode.
            trainer = Trainer(plan.config, runtime, beat=voting.close)
            trainer.fill_frozen(_fill_with_noise)
            _fill_with_noise(trainer.weight_pieces())
            batch, passes_s, update_s = _batch(trainer, TIMED_MICRO_BATCHES), 0.0, 0.0
            if plan.layout.pp > 1:
                voting.enter_context(AgreeingPeers())
            for _ in range(2):
                if on_gpu:
                    torch.cuda.reset_peak_memory_stats(device)
                passes_s = seconds(lambda: trainer.compute_gradients(batch))
                update_s = seconds(lambda: trainer.update(0.0, 1.0))
            if experts_in(plan.work.spec):
                routings.append(Rounds.fullest_counts)
                trainer.compute_gradients(batch)
    passes_s *= plan.work.shape.micro_batches / len(batch.micro_batches)
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    return Measurement(groups.rank, name, peak_memory_bytes(device), passes_s + update_s)


def _runtime(plan: Plan, groups: ProcessGroupManager, counts: Callable[[Rounds, int], Counts]) -> Runtime:
    runtime = Runtime.of(plan, groups)
    return replace(runtime, execution=replace(runtime.execution, assumed_counts=counts))


def _fill_with_noise(pieces: dict[str, Piece]) -> None:
    for piece in pieces.values():
        piece.data.normal_(std=0.02)


@contextmanager
def _one_rank_of(plan: Plan, device: torch.device) -> Iterator[ProcessGroupManager]:
    """In linear attention the ring's last rank needs the most, since all its tokens continue a document."""
    layout, ring_rank = plan.layout, (plan.layout.ring - 1) * bool(gated_deltas(plan.work.spec))
    rank = plan.peak.pp_rank * layout.world_size // layout.pp + ring_rank * layout.size("sp", "tp")
    start_fake_world(rank, layout.world_size)
    try:
        yield ProcessGroupManager(plan.layout, device, experts=bool(experts_in(plan.work.spec)))
    finally:
        dist.destroy_process_group()


class _SingleDocuments:
    """The most work that a sample can be."""

    def __init__(self, config: Config) -> None:
        tokens = np.random.default_rng(0).integers(config.model.vocab_size, size=config.data.seq_len + 1)
        self._sample = Sample(tokens, np.zeros(0, np.int64))

    def __getitem__(self, i: int) -> Sample:
        return self._sample


def _batch(trainer: Trainer, most: int) -> StepBatch:
    """Returns a step's first micro-batches. A pipeline needs all of them."""
    batch = trainer.batcher(_SingleDocuments(trainer.config), 0)
    return batch if trainer.groups.pp.size > 1 else replace(batch, micro_batches=batch.micro_batches[:most])
