"""A rank's memory at each phase of a step that can be its peak. FSDP's buffers follow torch's own order of events."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .activations import Activations, Moment
from .work import Work

MIB = 2**20
INTERPRETER_BYTES = 360 * MIB  # Python with torch loaded and a step run, on a CPU
COMPILER_BYTES = 130 * MIB
CUDA_PROCESS_BYTES = 6144 * MIB  # on the host: CUDA's libraries, NCCL and the compiler's workers
CUBLAS_BYTES = 64 * MIB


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
    parts: dict[str, int]  # they add up to the peak
    host_parts: dict[str, int]  # what the rank holds in host memory besides

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def tensor_bytes(self) -> int:
        return self.bytes - self.parts["runtime"]


def peak(work: Work) -> Peak:
    pp, activations = work.layout.pp, Activations(work)
    # With even stages no rank between these can be worse, since earlier ones have more micro-batches in flight.
    ranks = range(pp) if work.config.parallel.pp_layers else {0, 1 % pp, _first_whole(work) % pp, pp - 1}
    return max((_Rank(work, activations, rank).peak() for rank in ranks), key=lambda found: found.bytes)


def _first_whole(work: Work) -> int:
    return next((i for i, layers in enumerate(work.stages) if layers.start >= work.savings.recompute_layers), 0)


class _Rank:
    def __init__(self, work: Work, activations: Activations, pp_rank: int) -> None:
        self._work, self._activations, self._rank = work, activations, pp_rank
        self._stages = work.stages[pp_rank :: work.layout.pp]
        self._first, self._last = work.ends(pp_rank)
        self._parameters, self._tied = work.parameters(pp_rank), work.config.model.tie_word_embeddings
        self._pipelined, self._several = work.layout.pp > 1, work.shape.micro_batches > 1
        # Without resharding, whole fp32 gradients build up until the last micro-batch is done.
        self._accumulates = self._several and not work.savings.reshard
        self._recomputed = [activations.saved_recomputed(kept) for kept in (True, False)]
        self._whole = activations.saved_whole
        self._parks = work.savings.offload_activations
        self._standing = self._inputs() + self._pipeline_buffers()

    def peak(self) -> Peak:
        work, cpu = self._work, self._work.device == "cpu"
        shard, offloads = 4 * self._parameters / work.shards, work.savings.offload_optimizer
        worst = max(self._phases(), key=lambda phase: sum(phase[1:]))
        parts = {
            "weights": shard + worst.gathered,
            "gradients": worst.gradients,
            "optimizer": 2 * shard * (cpu or not offloads),
            "activations": worst.activations,
            "buffers": worst.buffers,
            "runtime": INTERPRETER_BYTES + COMPILER_BYTES * work.compiled if cpu else CUBLAS_BYTES,
        }
        host = {"checkpoint copy": 3 * shard * bool(work.config.checkpoint.every)}
        if not cpu:
            host |= {"optimizer": self._pinned_moments() * offloads, "activations": self._pinned_activations()}
            host["runtime"] = CUDA_PROCESS_BYTES
        elif _saves_midway(work):
            parts["buffers"] += host.pop("checkpoint copy")
        return Peak(worst.name, self._rank, _whole_bytes(parts), _whole_bytes(host))

    def _phases(self) -> Iterator[Phase]:
        work, units, size = self._work, self._work.units, self._work.value_bytes
        layers, table = max(self._stages, key=lambda layers: self._saved(layers)), units.vocabulary
        in_flight = self._in_flight()
        if self._last:
            saved = in_flight + self._saved(self._stages[-1])
            gathering = size * (units.block if self._tied else table) * (work.shards > 1)
            for moment in self._activations.loss():
                yield self._phase("the loss", 0, table, saved, moment, gathering * (not self._accumulates))
            if not (self._tied or self._pipelined):
                yield self._reducing("reducing the head's gradient", 0, table, saved + work.stream_bytes)
        borders = (work.savings.keep_attention_layers, work.savings.recompute_layers)
        for layer in {layers.stop - 1, layers.stop - 2, layers.start, *(border - 1 for border in borders)}:
            if layer in layers:
                yield from self._block(layers, layer, in_flight)
        if self._first:
            done = self._parameters - table
            lookup = Moment(self._activations.lookup(), (4 + size * (size < 4) + size * self._tied) * table)
            reduced = 4 * units.block * (not self._accumulates)
            yield self._phase("the embedding's backward pass", done, table, in_flight, lookup, reduced)
            if not self._pipelined:
                yield self._reducing("reducing the embedding's gradient", done, table, 0)
        largest = max(units.block, table * (self._first or self._last))
        if self._pipelined:
            yield self._reducing("reducing the gradients", 0, largest, 0)
        visiting = 8 * max(units.largest, table * (self._first or self._last)) / work.shards
        moments = visiting * work.savings.offload_optimizer + self._standing
        yield Phase("the optimizer", 4 * self._parameters / work.shards, 0, moments, 0)

    def _block(self, layers: range, layer: int, in_flight: float) -> Iterator[Phase]:
        work, units, size = self._work, self._work.units, self._work.value_bytes
        table, above = units.vocabulary, layers.stop - 1 - layer
        done = above * units.block + table * (self._last and not self._tied)
        saved = in_flight + self._saved(range(layers.start, layer))
        if layer < work.savings.recompute_layers:
            below = self._recomputed[layer > work.savings.keep_attention_layers]
            moments = self._activations.backward_recomputed(sum(below) * (self._parks and layer > layers.start))
        else:
            moments = self._activations.backward_whole()
        # The last unit's reduce-scatter keeps its input until the next begins, and the next unit's weights arrive.
        reducing = 4 * (units.block if above else table * (not self._tied)) * (not self._pipelined)
        arriving = size * (units.block if layer else table * (not self._tied)) * (work.shards > 1)
        arriving *= work.savings.reshard
        waiting = size * table * (self._tied and not self._pipelined)  # the head's gradient, for the embedding's
        name = f"the backward pass of block {layer}"
        for moment in moments:
            moment = moment._replace(gradients=moment.gradients + waiting)
            yield self._phase(name, done, units.block, saved, moment, reducing + arriving)
        if not self._pipelined:
            phase = self._reducing(name, done, units.block, saved + work.stream_bytes)
            yield phase._replace(buffers=phase.buffers + arriving, gradients=phase.gradients + waiting)

    def _phase(self, name: str, done: float, unit: float, saved: float, moment: Moment, buffers: float) -> Phase:
        """While `unit` parameters are at work, and the backward pass is past `done` others."""
        work, whole = self._work, self._parameters
        if work.savings.reshard:
            root = work.units.vocabulary * (self._tied and unit != work.units.vocabulary)
            gathered, gradients = unit + root, 4 * (whole if self._several else done) / work.shards
        elif self._accumulates:
            gathered, gradients = whole, 4 * whole
        else:
            gathered, gradients = whole - done, 4 * done / work.shards
        activations = saved + moment.activations
        return Phase(
            name, gradients + moment.gradients, activations, buffers + self._standing, gathered * work.value_bytes
        )

    def _reducing(self, name: str, done: float, unit: float, saved: float) -> Phase:
        """FSDP frees a unit's weights, copies its gradients into one fp32 buffer, and reduces that into a shard."""
        work, size = self._work, self._work.value_bytes
        terms = 4 * unit * (work.device != "cuda" or work.shards == 1)
        beside = max(
            0 if self._accumulates else size * unit, 4 * unit / work.shards + terms - 4 * unit * self._accumulates
        )
        phase = self._phase(name, done, unit, saved, Moment(0), 4 * unit + beside)
        return phase._replace(gathered=phase.gathered - size * unit)

    def _saved(self, layers: range) -> float:
        """What some layers hold between their forward and backward passes. On a CPU, offloading frees nothing."""
        kinds, stays = self._work.kinds(layers), self._work.device == "cpu" or not self._parks
        recomputed = kinds.with_attention * sum(self._recomputed[0]) + kinds.bare * sum(self._recomputed[1])
        return kinds.whole * self._whole + recomputed * stays

    def _passes_in_flight(self) -> int:
        """Forward passes of a stage that a pipeline rank has run, at most, without their backward passes."""
        pp, stages, count = self._work.layout.pp, len(self._stages), self._work.shape.micro_batches
        later = pp - 1 - self._rank
        return min(count * stages, 1 + (later if stages == 1 else (stages - 1) * pp + 2 * later))

    def _in_flight(self) -> float:
        """What the other micro-batches have saved."""
        if not self._pipelined:
            return 0
        mean = sum(map(self._saved, self._stages)) / len(self._stages)
        each = max(mean, self._saved(self._stages[0])) + self._work.stream_bytes + self._tables()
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

    def _tables(self) -> float:
        return 4 * self._work.tokens * self._work.config.model.head_size

    def _inputs(self) -> float:
        return 3 * 8 * self._work.tokens * self._work.shape.micro_batches + self._tables()

    def _pinned_activations(self) -> float:
        if not self._parks:
            return 0
        sizes = [sum(map(_pinned, tensors)) for tensors in self._recomputed]
        kinds = max(map(self._work.kinds, self._stages))
        return self._passes_in_flight() * (kinds.with_attention * sizes[0] + kinds.bare * sizes[1])

    def _pinned_moments(self) -> float:
        work = self._work
        ranks, layers = work.layout.tp * work.shards, sum(map(len, self._stages))
        sizes = {name: _pinned(4 * math.prod(shape) / ranks) for name, shape in work.unit_shapes}
        tables = (self._parameters - layers * work.units.block) // work.units.vocabulary
        block = sum(size for name, size in sizes.items() if ".layers." in name)
        return 2 * (layers * block + tables * sizes["model.embed_tokens.weight"])


def _pinned(size: float) -> int:
    """Torch's pinned allocator rounds up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length()


def _saves_midway(work: Work) -> bool:
    """A save at the very end comes after the last figure of memory that a run records."""
    settings, steps = work.config.checkpoint, work.config.run.stop_at_step or work.config.train.steps
    first = min(settings.every, settings.milestone_every or steps, *settings.milestones)
    return bool(settings.every and (first < steps or settings.every_minutes))


def _whole_bytes(parts: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in parts.items()}
