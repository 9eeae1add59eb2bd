"""A rank's memory at each phase of a step that can be its peak. FSDP's buffers follow torch's own order of events."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from .activations import Activations, Moment
from .work import NF4_BYTES, Part, Work, split_dim

MIB = 2**20
INTERPRETER_BYTES = 360 * MIB  # Python with torch loaded and a step run, on a CPU
CUDA_BUILD_BYTES = 340 * MIB  # PyPI's torch loads CUDA's libraries even without a GPU: 305 in 2.11, 360 in 2.14
COMPILER_BYTES = 130 * MIB
BITSANDBYTES_BYTES = 56 * MIB
CUDA_PROCESS_BYTES = 6144 * MIB  # on the host: CUDA's libraries, NCCL and the compiler's workers
CUBLAS_BYTES = 64 * MIB
NOTHING, BLOCK, TABLE = Part(), Part(blocks=1), Part(tables=1)


@cache
def interpreter_bytes() -> int:
    """With the torch that is installed here. Importing it to ask would cost a plan seconds."""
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
    # Of inner ranks with like stages the earliest is the worst, since it has the most micro-batches in flight.
    earliest = {tuple(map(work.kinds, work.stages[rank::pp])): rank for rank in range(pp - 2, 0, -1)}
    ranks = sorted({0, *earliest.values(), pp - 1})
    return max((_Rank(work, activations, rank).peak() for rank in ranks), key=lambda found: found.bytes)


class _Rank:
    def __init__(self, work: Work, activations: Activations, pp_rank: int) -> None:
        self._work, self._activations, self._rank = work, activations, pp_rank
        self._stages = work.stages[pp_rank :: work.layout.pp]
        self._first, self._last = work.ends(pp_rank)
        self._part, self._tied = work.part(pp_rank), work.config.model.tie_word_embeddings
        self._parameters, self._trained = work.units.of(self._part), work.trained.of(self._part)
        self._pipelined, self._several = work.layout.pp > 1, work.shape.micro_batches > 1
        # Without resharding, whole fp32 gradients build up until the last micro-batch is done.
        self._accumulates = self._several and not work.memory.reshard
        self._recomputed = [activations.saved_recomputed(kept) for kept in (True, False)]
        self._whole = activations.saved_whole
        self._parks = work.memory.offload_activations
        self._standing = self._inputs() + self._pipeline_buffers()

    def peak(self) -> Peak:
        work, cpu = self._work, self._work.device == "cpu"
        shard, offloads = 4 * self._trained / work.shards, work.memory.offload_optimizer
        frozen = work.value_bytes * (self._parameters - self._trained) / work.shards
        frozen += NF4_BYTES * self._part.blocks * work.linears * work.packs
        worst = max(self._phases(), key=lambda phase: sum(phase[1:]))
        libraries = COMPILER_BYTES * work.compiled + BITSANDBYTES_BYTES * work.packs
        parts = {
            "weights": shard + frozen + worst.gathered,
            "gradients": worst.gradients,
            "optimizer": 2 * shard * (cpu or not offloads),
            "activations": worst.activations,
            "buffers": worst.buffers,
            "runtime": interpreter_bytes() + libraries if cpu else CUBLAS_BYTES,
        }
        host = {"checkpoint copy": 3 * shard * bool(work.config.checkpoint.every)}
        if not cpu:
            host |= {"optimizer": self._pinned_moments() * offloads, "activations": self._pinned_activations()}
            host["runtime"] = CUDA_PROCESS_BYTES
        elif _saves_midway(work):
            parts["buffers"] += host.pop("checkpoint copy")
        return Peak(worst.name, self._rank, _whole_bytes(parts), _whole_bytes(host))

    def _phases(self) -> Iterator[Phase]:
        work, units, trained, size = self._work, self._work.units, self._work.trained, self._work.value_bytes
        layers, in_flight = max(self._stages, key=lambda layers: self._saved(layers)), self._in_flight()
        if self._last:
            saved = in_flight + self._saved(self._stages[-1])
            gathering = size * units.of(BLOCK if self._tied else TABLE) * (work.shards > 1)
            gathering *= not (self._accumulates and trained.vocabulary)  # only the first micro-batch gathers
            for moment in self._activations.loss():
                yield self._phase("the loss", NOTHING, TABLE, saved, moment, gathering)
            if not (self._tied or self._pipelined):
                yield self._reducing("reducing the head's gradient", NOTHING, TABLE, saved + work.stream_bytes)
        if work.adapted and work.shards > 1 and not self._pipelined:
            yield from self._gathering()
        if work.packs and work.device == "cpu":  # a layer is read, and a CPU quantises each weight through fp32 copies
            largest = work.config.model.hidden_size * work.config.model.intermediate_size / work.layout.tp
            yield Phase("quantising the base", 0, 0, size * work.linears + 16 * largest, 0)
        borders = (work.memory.keep_attention_layers, work.memory.recompute_layers)
        for layer in {layers.stop - 1, layers.stop - 2, layers.start, *(border - 1 for border in borders)}:
            if layer in layers:
                yield from self._block(layers, layer, in_flight)
        if self._first and trained.vocabulary:
            done = self._part._replace(tables=self._part.tables - 1)
            gradients = (4 + size * (size < 4) + size * self._tied) * trained.vocabulary
            lookup, reduced = Moment(self._activations.lookup(), gradients), 4 * trained.block * (not self._accumulates)
            gathered = TABLE if self._tied else NOTHING  # it is not gathered again for this
            yield self._phase("the embedding's backward pass", done, gathered, in_flight, lookup, reduced)
            if not self._pipelined:
                yield self._reducing("reducing the embedding's gradient", done, TABLE, 0)
        table = trained.vocabulary * (self._first or self._last)
        if self._pipelined:
            yield self._reducing("reducing the gradients", NOTHING, TABLE if table > trained.block else BLOCK, 0)
        visiting = 8 * max(trained.largest, table) / work.shards
        moments = visiting * work.memory.offload_optimizer + self._standing
        yield Phase("the optimizer", 4 * self._trained / work.shards, 0, moments, 0)

    def _gathering(self) -> Iterator[Phase]:
        """A gather's buffer lives until the next one is unpacked. That can be the peak if the tables are frozen."""
        work, size = self._work, self._work.value_bytes
        buffers, stream = size * work.units.of(Part(1, 1)), Moment(work.stream_bytes)
        first = self._phase("gathering the first block", NOTHING, BLOCK, 0, stream, buffers)
        yield first._replace(gathered=size * work.units.of(Part(1, self._tied or not work.memory.reshard)))
        if not self._tied:
            yield self._phase("gathering the head", NOTHING, TABLE, self._saved(self._stages[0]), stream, buffers)

    def _block(self, layers: range, layer: int, in_flight: float) -> Iterator[Phase]:
        work, units, trained, size = self._work, self._work.units, self._work.trained, self._work.value_bytes
        own_table, above = Part(tables=not self._tied), layers.stop - 1 - layer
        done = Part(above, self._last and not self._tied)
        saved = in_flight + self._saved(range(layers.start, layer))
        if layer < work.memory.recompute_layers:
            below = self._recomputed[layer > work.memory.keep_attention_layers]
            moments = self._activations.backward_recomputed(sum(below) * (self._parks and layer > layers.start))
        else:
            moments = self._activations.backward_whole()
        # The last unit's reduce-scatter keeps its input until the next begins, and the next unit's weights arrive.
        reducing = 4 * trained.of(BLOCK if above else own_table) * (not self._pipelined)
        arriving = size * units.of(BLOCK if layer else NOTHING) * (work.shards > 1) * work.memory.reshard
        # The head's gradient waits for the embedding's.
        waiting = size * trained.vocabulary * (self._tied and not self._pipelined)
        name = f"the backward pass of block {layer}"
        for moment in moments:
            moment = moment._replace(gradients=moment.gradients + waiting)
            yield self._phase(name, done, BLOCK, saved, moment, reducing + arriving)
        if not self._pipelined:
            phase = self._reducing(name, done, BLOCK, saved + work.stream_bytes)
            yield phase._replace(buffers=phase.buffers + arriving, gradients=phase.gradients + waiting)

    def _phase(self, name: str, done: Part, unit: Part, saved: float, moment: Moment, buffers: float) -> Phase:
        """While `unit` is at work, and the backward pass is past `done`."""
        work, units, reduced = self._work, self._work.units, self._work.trained.of(done)
        if work.memory.reshard:
            gathered = units.of(unit) + units.vocabulary * (self._tied and unit != TABLE)
            gradients = 4 * (self._trained if self._several else reduced) / work.shards
        elif self._accumulates:
            gathered, gradients = self._parameters, 4 * self._trained
        else:
            gathered, gradients = self._parameters - units.of(done), 4 * reduced / work.shards
        activations = saved + moment.activations
        return Phase(
            name, gradients + moment.gradients, activations, buffers + self._standing, gathered * work.value_bytes
        )

    def _reducing(self, name: str, done: Part, unit: Part, saved: float) -> Phase:
        """FSDP frees a unit's weights, copies its gradients into one fp32 buffer, and reduces that into a shard."""
        work, size, count = self._work, self._work.value_bytes, self._work.trained.of(unit)
        terms = 4 * count * (work.device != "cuda" or work.shards == 1)
        beside = max(
            0 if self._accumulates else size * count, 4 * count / work.shards + terms - 4 * count * self._accumulates
        )
        phase = self._phase(name, done, unit, saved, Moment(0), 4 * count + beside)
        return phase._replace(gathered=phase.gathered - size * work.units.of(unit))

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
        sizes = {
            name: _pinned(
                4 * math.prod(shape) / work.shards / (1 if split_dim(name, shape) is None else work.layout.tp)
            )
            for name, shape in work.shapes.trained
        }
        block = sum(size for name, size in sizes.items() if ".layers." in name)
        return 2 * (self._part.blocks * block + self._part.tables * sizes.get("model.embed_tokens.weight", 0))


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
