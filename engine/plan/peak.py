"""A rank's memory at each phase of a step that can be its peak."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...models.ffn.experts import experts_in
from ...models.mixers.softmax import attentions
from .activations import Activations, EndActivations
from .block import BlockWork, Footprint
from .weights import TABLE, Moment, WeightMemory
from .work import Work

MIB = 2**20
INTERPRETER_BYTES = 360 * MIB  # Python takes this on a CPU, with torch loaded and a step run.
CUDA_BUILD_BYTES = 340 * MIB  # PyPI's torch loads CUDA's libraries even without a GPU: 305 in 2.11, 360 in 2.14.
COMPILER_BYTES = 130 * MIB
BITSANDBYTES_BYTES = 56 * MIB
CUDA_PROCESS_BYTES = 6144 * MIB  # CUDA's libraries, NCCL and the compiler's workers take this on the host.
CUBLAS_BYTES = 64 * MIB
NOTHING = Footprint()


@cache
def interpreter_bytes() -> int:
    """Goes by the files of the torch that is installed here, since importing it would cost a plan seconds."""
    torch = find_spec("torch")
    has_cuda = bool(torch and torch.origin and (Path(torch.origin).parent / "lib/libtorch_cuda.so").exists())
    return INTERPRETER_BYTES + CUDA_BUILD_BYTES * has_cuda


class _Usage(NamedTuple):
    """The bytes that a rank holds in one phase, besides its shards of the weights and of the optimizer's state."""

    phase: str
    gradients: float = 0
    activations: float = 0
    buffers: float = 0
    gathered: float = 0

    @property
    def total(self) -> float:
        return self.gradients + self.activations + self.buffers + self.gathered


@dataclass(frozen=True)
class Peak:
    """The worst rank at its worst moment."""

    phase: str
    pp_rank: int
    parts: dict[str, int]  # They add up to the peak.
    host_parts: dict[str, int]  # The rank holds these in host memory besides.

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def tensor_bytes(self) -> int:
        return self.bytes - self.parts["runtime"]


def peak(work: Work) -> Peak:
    pp, activations = work.layout.pp, {block: Activations(work, block) for block in work.model.places}
    # Of inner ranks with like stages the earliest is the worst, since it has the most micro-batches in flight.
    earliest = {tuple(map(work.count, work.stages[rank::pp])): rank for rank in range(pp - 2, 0, -1)}
    ranks = sorted({0, *earliest.values(), pp - 1})
    return max((_Rank(work, activations, rank).peak() for rank in ranks), key=lambda found: found.bytes)


def checkpoint_share_bytes(work: Work, pp_rank: int) -> float:
    """Counts what a rank copies to the host for a save. Replicas divide what they hold in common."""
    held = [(pool.held(pp_rank), pool.shards) for pool in work.pools]
    return 4 * sum(each.trained / shards + each.state for each, shards in held) / work.layout.replicas


class _Rank:
    def __init__(self, work: Work, activations: dict[BlockWork, Activations], pp_rank: int) -> None:
        self._work, self._activations, self._rank = work, activations, pp_rank
        self._stages = work.stages[pp_rank :: work.layout.pp]
        self._first, self._last = pp_rank == 0, pp_rank == work.layout.pp - 1
        self._pools = [WeightMemory(pool, pp_rank) for pool in work.pools]
        self._table, self._tied = work.model.table, work.spec.tied
        self._pipelined, self._several = work.layout.pp > 1, work.shape.micro_batches > 1
        self._shares_table = self._tied and not self._pipelined
        self._saved = cache(self._count_saved)
        self._offloads = work.memory.offload_activations
        self._stays = work.device == "cpu" or not self._offloads  # On a CPU, offloading frees nothing.
        ropes = {each.rope for each in attentions(work.spec)}
        self._rotary = 4 * work.tokens * sum(rope.size for rope in ropes if rope)
        rows = 3 + bool(experts_in(work.spec))  # Tokens, targets, positions and a router's sequences are int64.
        inputs = rows * 8 * work.tokens * work.shape.micro_batches
        self._standing = inputs + self._rotary + self._pipeline_buffers()  # These last for the whole step.

    def peak(self) -> Peak:
        work, cpu, offloads = self._work, self._work.device == "cpu", self._work.memory.offload_optimizer
        held = sum((pool.held for pool in self._pools), NOTHING)
        shard, frozen = sum(pool.masters for pool in self._pools), sum(pool.frozen for pool in self._pools)
        worst = max(self._phases(), key=lambda usage: usage.total)
        libraries = COMPILER_BYTES * work.compiled + BITSANDBYTES_BYTES * work.packs
        parts = {
            "weights": shard + frozen + worst.gathered,
            "gradients": worst.gradients,
            "optimizer": 4 * held.state * (cpu or not offloads),
            "activations": worst.activations,
            "buffers": worst.buffers,
            "runtime": interpreter_bytes() + libraries if cpu else CUBLAS_BYTES,
        }
        host = {"checkpoint copy": checkpoint_share_bytes(work, self._rank) * bool(work.config.checkpoint.every)}
        if not cpu:
            host |= {"optimizer": held.pinned_state_bytes * offloads, "activations": self._pinned_activations()}
            host["runtime"] = CUDA_PROCESS_BYTES
        elif _saves_midway(work):
            parts["buffers"] += host.pop("checkpoint copy")
        return Peak(worst.phase, self._rank, _whole_bytes(parts), _whole_bytes(host))

    def _phases(self) -> Iterator[_Usage]:
        work, in_flight, ends = self._work, self._in_flight(), EndActivations(self._work)
        layers, top = max(self._stages, key=self._saved), len(work.spec.layers) - 1
        if self._last:
            saved = in_flight + self._saved(self._stages[-1])
            yield self._phase("the loss", saved + ends.loss(), Moment(gathered=[TABLE], summing=[TABLE]))
            if self._stages[-1]:
                # A tied table stays gathered, while each block's neighbour arrives.
                moment = Moment(gathered=[TABLE, *self._stages[-1][-1 - self._shares_table :]], arriving=TABLE)
                yield self._phase("gathering the head", saved + 2 * work.stream_bytes, moment)
        blocks = [each for pool in work.pools for each in pool.model.places]
        if work.packs and work.device == "cpu":  # A layer is read, and a CPU quantises each weight through fp32 copies.
            largest = work.spec.hidden_size * max(each.ffn_out.features for each in blocks)
            packed = sum(max(each.size.packed for each in pool.model.places) for pool in work.pools)
            yield _Usage("quantising the base", buffers=work.value_bytes * packed + 16 * largest)
        for layer in self._candidates(layers):
            yield self._block(layers, layer, in_flight)
        if self._first and self._table.trained:
            moment = Moment(range(top + 1), summing=[TABLE], leaving=0 if self._stages[0] else None)
            yield self._phase("the embedding's backward pass", in_flight + ends.lookup(), moment)
            last = self._phase("reducing the embedding's gradient", in_flight, Moment(range(top + 1), leaving=TABLE))
            yield last._replace(gradients=last.gradients + 4 * self._table.trained / work.shards * (not self._several))
        gradients, _, frozen = map(sum, zip(*(pool.in_the_optimizer() for pool in self._pools), strict=True))
        buffers = self._optimizer_buffers(blocks) + self._standing
        yield _Usage("the optimizer", gradients=gradients, buffers=buffers, gathered=frozen)

    def _optimizer_buffers(self, blocks: list[BlockWork]) -> float:
        """Offloaded state visits the device, and a weight whose update is measured is copied, each one at a time."""
        work, table = self._work, self._table if self._first or self._last else NOTHING
        offloads, matrices = work.memory.offload_optimizer, [pool.matrices(self._rank) for pool in work.pools]
        visiting = max(table.state, *(each.largest_state for each in blocks)) * offloads
        copied = max(table.trained / work.shards, *(each.largest_shard for each in blocks))
        in_batches = (work.matrix_bytes * each.buffers + 4 * each.visiting_state * offloads for each in matrices)
        return max(4 * (visiting + copied * bool(work.config.log.layers_every)), *in_batches)

    def _candidates(self, layers: range) -> set[int]:
        """Lists the layers whose backward pass can be the peak: a stage's ends, and the last of each kind and mode."""
        work, memory = self._work, self._work.memory
        found = {layers.start, layers.start + 1, layers.stop - 2, *(layer + 1 for layer in work.replayed[-8:])}
        for end in memory.keep_attention_layers, memory.recompute_layers, layers.stop:
            found |= {places[bisect_left(places, end) - 1] for places in work.model.places.values()}
        return {layer for layer in found if layer in layers}

    def _block(self, layers: range, layer: int, in_flight: float) -> _Usage:
        work, memory, top = self._work, self._work.memory, len(self._work.spec.layers) - 1
        own, stays = self._activations[work.model.blocks[layer]], self._stays
        saved = in_flight + self._saved(range(layers.start, layer))
        if layer - 1 in work.replayed:  # The inputs of its segment's earlier layers exist again.
            segment = next(each for each in memory.segments(layers) if layer in each)
            saved += (layer - segment.start - 1) * work.stream_bytes * stays
        below = layer - 1 if layer > layers.start else None
        fetched = 0.0
        if self._offloads and below is not None and layer <= memory.recompute_layers and not work.replayed:
            lower = self._activations[work.model.blocks[layer - 1]]
            fetched = lower.saved_recomputed(layer <= memory.keep_attention_layers)
        saved += fetched + (own.backward_recomputed if layer < memory.recompute_layers else own.backward_whole)
        above = layer + 1 if layer + 1 in layers else TABLE if self._last and not self._shares_table else None
        gathered, summing = [layer] if below is None else [layer, below], [layer, *[TABLE] * self._shares_table]
        moment = Moment(range(layer + 1, top + 1), gathered, summing, arriving=below, leaving=above)
        return self._phase(f"the backward pass of block {layer}", saved, moment)

    def _phase(self, name: str, activations: float, moment: Moment) -> _Usage:
        gradients, buffers, gathered = map(sum, zip(*(pool.at(moment) for pool in self._pools), strict=True))
        return _Usage(name, gradients, activations, buffers + self._standing, gathered)

    def _count_saved(self, layers: range) -> float:
        """Counts what layers hold between their forward and backward passes."""
        whole = sum(count.whole * self._activations[block].saved_whole for block, count in self._work.count(layers))
        return whole + (self._saved_recomputed(layers) if self._stays else 0)

    def _saved_recomputed(self, layers: range) -> float:
        dropped = sum(layer + 1 in layers for layer in self._work.replayed)
        return -dropped * self._work.stream_bytes + sum(
            number * self._activations[block].saved_recomputed(with_attention)
            for block, count in self._work.count(layers)
            for number, with_attention in ((count.with_attention, True), (count.bare, False))
            if number
        )

    def _passes_in_flight(self) -> int:
        """Counts the most forward passes that a pipeline rank has run without their backward passes."""
        pp, stages, count = self._work.layout.pp, len(self._stages), self._work.shape.micro_batches
        later = pp - 1 - self._rank
        return min(count * stages, 1 + (later if stages == 1 else (stages - 1) * pp + 2 * later))

    def _in_flight(self) -> float:
        """Returns what the other micro-batches have saved."""
        if not self._pipelined:
            return 0
        mean = sum(map(self._saved, self._stages)) / len(self._stages)
        each = max(mean, self._saved(self._stages[0])) + self._work.stream_bytes + self._rotary
        return (self._passes_in_flight() - 1) * each

    def _pipeline_buffers(self) -> float:
        """Torch's stages keep a buffer for each micro-batch's input, and one for its output's gradient."""
        work = self._work
        if not self._pipelined:
            return 0
        links = 2 * len(self._stages) - self._first - self._last
        # The interleaved schedule also keeps all that it has sent, until the step ends.
        keeps_sent = len(self._stages) > 1 and work.holds_sent
        return links * (work.shape.micro_batches * (1 + keeps_sent) + 1) * work.stream_bytes

    def _pinned_activations(self) -> float:
        if not self._offloads:
            return 0
        work = self._work
        replayed = bool(work.replayed) * work.memory.keep_inputs_every * work.stream_bytes
        return self._passes_in_flight() * max(map(self._saved_recomputed, self._stages)) + replayed


def _saves_midway(work: Work) -> bool:
    """A save at the very end comes after the last figure of memory that a run records."""
    settings, steps = work.config.checkpoint, work.config.run.stop_at_step or work.config.train.steps
    first = min(settings.every, settings.milestone_every or steps, *settings.milestones)
    return bool(settings.every and (first < steps or settings.every_minutes))


def _whole_bytes(parts: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in parts.items()}
