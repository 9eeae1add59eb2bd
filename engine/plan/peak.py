"""A rank's memory at each phase of a step that can be its peak. FSDP's buffers follow torch's own order of events."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...models.mixers.softmax import attentions
from .activations import Activations, EndActivations, Moment
from .block import BlockWork, Footprint, pinned
from .work import NF4_BYTES, Work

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


class Phase(NamedTuple):
    name: str
    gradients: float
    activations: float
    buffers: float
    gathered: float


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


class _Rank:
    def __init__(self, work: Work, activations: dict[BlockWork, Activations], pp_rank: int) -> None:
        self._work, self._activations, self._rank = work, activations, pp_rank
        self._stages = work.stages[pp_rank :: work.layout.pp]
        self._first, self._last = pp_rank == 0, pp_rank == work.layout.pp - 1
        self._held, self._table, self._tied = work.held(pp_rank), work.model.table, work.spec.tied
        self._largest_block = max((block.size for block in work.model.places), key=lambda size: size.gathered)
        self._pipelined, self._several = work.layout.pp > 1, work.shape.micro_batches > 1
        # Without resharding, whole fp32 gradients build up until the last micro-batch is done.
        self._accumulates = self._several and not work.memory.reshard
        self._saved = cache(self._count_saved)
        self._offloads = work.memory.offload_activations
        self._rotary = (
            4 * work.tokens * sum(rope.size for rope in {each.rope for each in attentions(work.spec)} if rope)
        )
        inputs = 3 * 8 * work.tokens * work.shape.micro_batches  # Tokens, targets and positions are int64.
        self._standing = inputs + self._rotary + self._pipeline_buffers()

    def peak(self) -> Peak:
        work, held, cpu = self._work, self._held, self._work.device == "cpu"
        shard, offloads = 4 * held.trained / work.shards, work.memory.offload_optimizer
        frozen = work.value_bytes * (held.gathered - held.trained) / work.shards + NF4_BYTES * held.packed
        worst = max(self._phases(), key=lambda phase: sum(phase[1:]))
        libraries = COMPILER_BYTES * work.compiled + BITSANDBYTES_BYTES * work.packs
        parts = {
            "weights": shard + frozen + worst.gathered,
            "gradients": worst.gradients,
            "optimizer": 4 * held.state * (cpu or not offloads),
            "activations": worst.activations,
            "buffers": worst.buffers,
            "runtime": interpreter_bytes() + libraries if cpu else CUBLAS_BYTES,
        }
        host = {"checkpoint copy": (shard + 4 * held.state) * bool(work.config.checkpoint.every)}
        if not cpu:
            host |= {"optimizer": held.pinned_state_bytes * offloads, "activations": self._pinned_activations()}
            host["runtime"] = CUDA_PROCESS_BYTES
        elif _saves_midway(work):
            parts["buffers"] += host.pop("checkpoint copy")
        return Peak(worst.name, self._rank, _whole_bytes(parts), _whole_bytes(host))

    def _phases(self) -> Iterator[Phase]:
        work, table, block, size = self._work, self._table, self._largest_block, self._work.value_bytes
        layers, in_flight, ends = max(self._stages, key=self._saved), self._in_flight(), EndActivations(work)
        if self._last:
            saved = in_flight + self._saved(self._stages[-1])
            gathering = size * (block if self._tied else table).gathered * (work.shards > 1)
            gathering *= not (self._accumulates and table.trained)  # Only the first micro-batch gathers.
            for moment in ends.loss():
                yield self._phase("the loss", NOTHING, table, saved, moment, gathering)
            if not (self._tied or self._pipelined):
                yield self._reducing("reducing the head's gradient", NOTHING, table, saved + work.stream_bytes)
        if work.adapted and work.shards > 1 and not self._pipelined:
            yield from self._gathering()
        if work.packs and work.device == "cpu":  # A layer is read, and a CPU quantises each weight through fp32 copies.
            largest = work.spec.hidden_size * max(each.ffn_out.features for each in work.model.places)
            yield Phase("quantising the base", 0, 0, size * block.packed + 16 * largest, 0)
        for layer in self._suspects(layers):
            yield from self._block(layers, layer, in_flight)
        if self._first and table.trained:
            done = self._held + table * -1
            gradients = (4 + size * (size < 4) + size * self._tied) * table.trained
            lookup, reduced = Moment(ends.lookup(), gradients), 4 * block.trained * (not self._accumulates)
            gathered = table if self._tied else NOTHING  # It is not gathered again for this.
            yield self._phase("the embedding's backward pass", done, gathered, in_flight, lookup, reduced)
            if not self._pipelined:
                yield self._reducing("reducing the embedding's gradient", done, table, 0)
        own_table = table if self._first or self._last else NOTHING
        if self._pipelined:
            unit = table if own_table.trained > block.trained else block
            yield self._reducing("reducing the gradients", NOTHING, unit, 0)
        visiting = 4 * max(own_table.state, *(each.largest_state for each in work.model.places))
        buffers = visiting * work.memory.offload_optimizer + self._standing
        yield Phase("the optimizer", 4 * self._held.trained / work.shards, 0, buffers, 0)

    def _suspects(self, layers: range) -> set[int]:
        """Lists the layers whose backward pass can be the peak: a stage's ends, and the last of each kind and mode."""
        memory, found = self._work.memory, {layers.start, layers.stop - 2}
        for end in memory.keep_attention_layers, memory.recompute_layers, layers.stop:
            found |= {places[bisect_left(places, end) - 1] for places in self._work.model.places.values()}
        return {layer for layer in found if layer in layers}

    def _gathering(self) -> Iterator[Phase]:
        """A gather's buffer lives until the next one is unpacked. That can be the peak if the tables are frozen."""
        work, table, block, size = self._work, self._table, self._largest_block, self._work.value_bytes
        buffers, stream = size * (block.gathered + table.gathered), Moment(work.stream_bytes)
        first = self._phase("gathering the first block", NOTHING, block, 0, stream, buffers)
        yield first._replace(
            gathered=size * (block.gathered + table.gathered * (self._tied or not work.memory.reshard))
        )
        if not self._tied:
            yield self._phase("gathering the head", NOTHING, table, self._saved(self._stages[0]), stream, buffers)

    def _block(self, layers: range, layer: int, in_flight: float) -> Iterator[Phase]:
        work, block, size = self._work, self._work.model.blocks[layer], self._work.value_bytes
        own_table, above = NOTHING if self._tied else self._table, range(layer + 1, layers.stop)
        done, below = work.model.size(above) + own_table * self._last, work.model.blocks[max(layer - 1, 0)]
        saved = in_flight + self._saved(range(layers.start, layer))
        if layer < work.memory.recompute_layers:
            fetched = sum(self._activations[below].saved_recomputed(layer <= work.memory.keep_attention_layers))
            moments = self._activations[block].backward_recomputed(fetched * (self._offloads and layer > layers.start))
        else:
            moments = self._activations[block].backward_whole()
        # The last unit's reduce-scatter keeps its input until the next begins, and the next unit's weights arrive.
        reducing = 4 * (work.model.blocks[layer + 1].size if above else own_table).trained * (not self._pipelined)
        arriving = size * below.size.gathered * (layer > 0 and work.shards > 1 and work.memory.reshard)
        # The head's gradient waits for the embedding's.
        waiting = size * self._table.trained * (self._tied and not self._pipelined)
        name = f"the backward pass of block {layer}"
        for moment in moments:
            moment = moment._replace(gradients=moment.gradients + waiting)
            yield self._phase(name, done, block.size, saved, moment, reducing + arriving)
        if not self._pipelined:
            phase = self._reducing(name, done, block.size, saved + work.stream_bytes)
            yield phase._replace(buffers=phase.buffers + arriving, gradients=phase.gradients + waiting)

    def _phase(
        self, name: str, done: Footprint, unit: Footprint, saved: float, moment: Moment, buffers: float
    ) -> Phase:
        """Adds up the memory while `unit` is at work, and the backward pass is past `done`."""
        work, held = self._work, self._held
        if work.memory.reshard:
            gathered = unit.gathered + self._table.gathered * (self._tied and unit is not self._table)
            gradients = 4 * (held if self._several else done).trained / work.shards
        elif self._accumulates:
            gathered, gradients = held.gathered, 4 * held.trained
        else:
            gathered, gradients = held.gathered - done.gathered, 4 * done.trained / work.shards
        activations = saved + moment.activations
        return Phase(
            name, gradients + moment.gradients, activations, buffers + self._standing, gathered * work.value_bytes
        )

    def _reducing(self, name: str, done: Footprint, unit: Footprint, saved: float) -> Phase:
        """FSDP frees a unit's weights, copies its gradients into one fp32 buffer, and reduces that into a shard."""
        work, size, count = self._work, self._work.value_bytes, unit.trained
        terms = 4 * count * (work.device != "cuda" or work.shards == 1)
        beside = max(
            0 if self._accumulates else size * count, 4 * count / work.shards + terms - 4 * count * self._accumulates
        )
        phase = self._phase(name, done, unit, saved, Moment(0), 4 * count + beside)
        return phase._replace(gathered=phase.gathered - size * unit.gathered)

    def _count_saved(self, layers: range) -> float:
        """Counts what layers hold between their forward and backward passes. On a CPU, offloading frees nothing."""
        whole = sum(count.whole * self._activations[block].saved_whole for block, count in self._work.count(layers))
        stays = self._work.device == "cpu" or not self._offloads
        return whole + (self._saved_recomputed(layers, float) if stays else 0)

    def _saved_recomputed(self, layers: range, allocated: Callable[[float], float]) -> float:
        return sum(
            number * sum(map(allocated, self._activations[block].saved_recomputed(with_attention)))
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
        keeps_sent = len(self._stages) > 1 and work.device != "fake"
        return links * (work.shape.micro_batches * (1 + keeps_sent) + 1) * work.stream_bytes

    def _pinned_activations(self) -> float:
        if not self._offloads:
            return 0
        return self._passes_in_flight() * max(self._saved_recomputed(layers, pinned) for layers in self._stages)


def _saves_midway(work: Work) -> bool:
    """A save at the very end comes after the last figure of memory that a run records."""
    settings, steps = work.config.checkpoint, work.config.run.stop_at_step or work.config.train.steps
    first = min(settings.every, settings.milestone_every or steps, *settings.milestones)
    return bool(settings.every and (first < steps or settings.every_minutes))


def _whole_bytes(parts: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in parts.items()}
