"""The seconds of a step's traffic that no arithmetic hides, axis by axis."""

from typing import NamedTuple

from .experts import expert_works
from .hardware import Hardware
from .kernels import Kernels
from .mixers import mixer_cost
from .network import SMALL_MESSAGE_SHARE, Link
from .traffic import FSDP_AXES, tp_collectives
from .work import FORWARD_SHARE, Work

TP_EXPOSED = 0.4  # The rest of tp's traffic travels beside slices of its matmuls.
WAITING_SHARE = 16 / 132  # It is assumed: a collective holds this share of a GPU's multiprocessors while it waits.
SUM_BYTES = 12  # Adding two fp32 values reads both and writes one.
# Without a fused kernel, a matrix's shard takes these bytes more, and is read or written this often on its way.
MATRIX_BYTES, MATRIX_COPIES = 28, 12


class _Repeats(NamedTuple):
    """How often FSDP gathers and reduces a mean layer in a step. The tables go with the last layer."""

    gathers: float
    regathers: float  # These are for the backward passes.
    reductions: float
    table_gathers: int
    table_reductions: int

    @classmethod
    def of(cls, work: Work) -> "_Repeats":
        count, layers = work.shape.micro_batches, len(work.spec.layers)
        weights, gradients = work.memory.reshard_weights_layers, work.memory.reshard_gradients_layers
        return cls(
            gathers=1 + (count - 1) * weights / layers,
            regathers=count * weights / layers,
            reductions=1 + (count - 1) * gradients / layers,
            table_gathers=count if weights else 1,
            table_reductions=count if gradients else 1,
        )


class ExposedTraffic:
    """Each method returns the seconds that something adds to a step."""

    def __init__(self, work: Work, sent: dict[str, float], hardware: Hardware, links: dict[str, Link]) -> None:
        self._work, self._sent, self._hardware, self._links = work, sent, hardware, links
        self._layer_passes = work.shape.micro_batches * len(work.spec.layers) / work.layout.pp

    def in_memory(self) -> float:
        """Even a hidden collective takes memory bandwidth. A gather or a reduction has a whole tensor and a part."""
        layout, sent = self._work.layout, self._sent
        touched = _gathered_bytes(sent["tp"], layout.tp) + 2 * sent["sp"] / (1 - 1 / layout.sp or 1)
        touched += 2 * sent.get("ep", 0) / (1 - 1 / layout.ep or 1)
        return (touched + 2 * (sent["ring"] + sent["pp"])) / self._hardware.memory_bytes_per_s

    def tp(self) -> float:
        work = self._work
        calls = (work.layout.tp > 1) * work.shape.micro_batches * tp_collectives(work) / work.layout.pp
        return TP_EXPOSED * self._wire("tp") + calls * work.tiles(work.memory.tile_tokens) * self._latency("tp")

    def sp(self, part: str, mixing: float) -> float:
        """Of groups that overlap, only the first's arrival and the last's return are waited for.

        It covers the layers whose mixers take the `mixing` seconds of one part of a step.
        """
        work = self._work
        if work.layout.sp == 1:
            return 0
        kinds = [(block, count) for block, count in work.count() if mixer_cost(work, block).part == part]
        passes, seconds = work.shape.micro_batches / work.layout.pp, 0.0
        wire = passes * sum(mixer_cost(work, block).exchanged(count) for block, count in kinds) / self._rate("sp")
        for block, count in kinds:
            kept = count.whole, work.overlapped(block).groups, True
            recomputed = count.recomputed, work.grouped(block).groups, work.memory.overlap_groups
            for layers, groups, overlap in kept, recomputed:
                exposed = 1 / (2 * groups) if overlap and groups > 1 else 1
                own = wire * exposed + beyond(wire * (1 - exposed), mixing)
                seconds += own * layers / sum(each.total for _, each in kinds)
                seconds += passes * layers * 4 * groups * exposed * self._latency("sp")
        return seconds

    def ring(self, attention: float) -> float:
        work = self._work
        cover = attention * (1 if work.config.parallel.ring_mode == "p2p" else 1 / work.layout.ring)
        link, passes = self._links["ring"], self._layer_passes * work.head_groups * 3
        a_pass = link.latency_s if link.pattern == "ring" else (work.layout.ring - 1) * link.send_latency_s
        return beyond(self._wire("ring"), cover) + passes * a_pass

    def ep(self, kernels: Kernels) -> tuple[float, float]:
        """Returns the wait for the exchange, and that for the rank with the most tokens.

        The first round's arrival is waited for, and in the forward pass the last one's return.
        """
        work, hardware, fp8, waits, skew = self._work, self._hardware, bool(kernels.fp8), 0.0, 0.0
        for each, layers, again in expert_works(work):
            passes, rate, ep = layers * work.shape.micro_batches / work.layout.pp, self._rate("ep"), work.layout.ep
            busy = each.matmul_seconds(hardware, fp8, again)
            busy += each.moved_bytes(fp8, again) / hardware.memory_bytes_per_s
            forward, backward = each.sent_bytes(1 + again, 0) / rate, each.sent_bytes(0, 1) / rate
            exposed = forward / each.rounds + backward * 2 / 3 / each.rounds_in_a_tile
            in_memory = exposed * 2 * rate / (1 - 1 / ep or 1) / hardware.memory_bytes_per_s  # It is counted apart.
            own = beyond(exposed, in_memory) + beyond(forward + backward - exposed, busy)
            own += 4 * self._latency("ep")
            waits, skew = waits + passes * own, skew + passes * (each.skew - 1) * (busy + own)
        return waits, skew

    def pp(self, busy: float) -> float:
        """Nothing hides the sends that fill the pipeline, and those that drain it."""
        a_send = self._latency("pp") + self._work.stream_bytes / self._rate("pp")
        return beyond(self._wire("pp"), busy) + 2 * (self._work.layout.pp - 1) * a_send

    def totals(self) -> float:
        """All ranks sum their targets before a step's passes, and gather their losses and norms after them."""
        world = self._links["world"]
        return SMALL_MESSAGE_SHARE * (self._all_reduce("world", 0) + world.latency_s)

    def on_matrices(self, pool: Work, axis: str) -> float:
        """Returns the time of Muon or GaLore besides their passes over the state. Most of their traffic is hidden."""
        work, own, hardware = self._work, pool.matrices(0), self._hardware
        if not own.held:
            return 0
        busy, a_value = own.flops / hardware.matmul_flops(work.matrix_dtype), work.matrix_bytes / self._rate(axis)
        exposed = own.exposed * a_value + 2 * min(own.rounds, 1) * self._latency(axis)
        exchange = own.owned * a_value + 2 * own.rounds * self._latency(axis)
        broadcast = own.held * (work.layout.replicas > 1) * work.matrix_bytes / self._rate("replicas")
        broadcast += own.broadcasts * self._links["replicas"].send_latency_s
        copies = own.held * (MATRIX_BYTES + MATRIX_COPIES * work.matrix_bytes) / hardware.memory_bytes_per_s
        return busy + copies + exposed + beyond(exchange - exposed, busy) + broadcast

    def sharding(self, busy: float) -> float:
        """Adds up the waits for FSDP and for the replicas, and the time of their passes over memory."""
        repeats = _Repeats.of(self._work)
        waits = self._blocks_waits(repeats, busy) + self._table_waits(repeats, busy)
        return waits + self._sharding_bytes(repeats) / self._hardware.memory_bytes_per_s

    def _blocks_waits(self, repeats: _Repeats, busy: float) -> float:
        """A layer's collectives hide behind its neighbour's work."""
        work, gathers, regathers, reductions = self._work, repeats.gathers, repeats.regathers, repeats.reductions
        forward, backward = (busy / work.shape.micro_batches * share for share in (FORWARD_SHARE, 1 - FORWARD_SHARE))
        gather = reduction = waiting = all_reduces = shard_values = 0.0
        for axis, pool in zip(FSDP_AXES, work.pools, strict=False):
            a_byte, a_call = (1 - 1 / pool.shards) / self._rate(axis), self._latency(axis) / work.layout.pp
            held, calls = pool.held(0), pool.model.block_collectives
            gather += work.value_bytes * held.gathered * a_byte + calls.gathers * a_call
            reduction += 4 * held.trained * a_byte + calls.reductions * a_call
            waiting += ((gathers + regathers) * calls.gathers + reductions * calls.reductions) * a_call
            all_reduces += calls.reducing_layers / work.layout.pp
            shard_values += held.trained / pool.shards
        both = min(regathers, reductions)
        waits = gathers * beyond(gather, forward) + both * beyond(gather + reduction, backward)
        waits += (regathers - both) * beyond(gather, backward) + (reductions - both) * beyond(reduction, backward)
        waits += WAITING_SHARE * min(waiting, busy) * (self._hardware.device == "cuda")
        # Replicas sum a layer's shards in the last backward pass, where FSDP leaves them the network.
        in_blocks = shard_values - work.model.table.trained / work.shards
        left = backward - reduction * (self._links["fsdp"].name == "network")
        return waits + beyond(self._all_reduce("replicas", 4 * in_blocks, all_reduces), max(left, 0))

    def _table_waits(self, repeats: _Repeats, busy: float) -> float:
        """The embedding has no neighbour to hide behind, but for the first layer of the next micro-batch."""
        work, table = self._work, self._work.model.table
        a_byte, a_call = (1 - 1 / work.shards) / self._rate("fsdp"), self._latency("fsdp")
        gather = work.value_bytes * table.gathered * a_byte + a_call
        reduction = 4 * table.trained * a_byte + a_call * bool(table.trained)
        a_layer = FORWARD_SHARE * busy / work.shape.micro_batches / len(work.spec.layers)
        waits = repeats.table_gathers * gather + reduction + (repeats.table_reductions - 1) * beyond(reduction, a_layer)
        return waits + self._all_reduce("replicas", 4 * table.trained / work.shards)

    def _sharding_bytes(self, repeats: _Repeats) -> float:
        """A shard is cast for each gather, reduced shards are added up, and a lookup's gradient starts as zeros."""
        work, gathers, reductions = self._work, repeats.gathers + repeats.regathers, repeats.reductions
        casts = gathers * (4 + work.value_bytes) * (work.value_bytes < 4)
        moved = repeats.table_reductions * 4 * work.model.table.trained * (not work.spec.tied) + self._sent["replicas"]
        for axis, pool in zip(FSDP_AXES, work.pools, strict=False):
            held, sums = pool.held(0), (reductions - 1) * SUM_BYTES * (pool.shards > 1)
            moved += (casts + sums) * held.trained / pool.shards + _gathered_bytes(self._sent[axis], pool.shards)
            # Weights that share a collective are copied out of it, and their gradients into it.
            moved += 2 * held.bundled * (gathers * work.value_bytes + reductions * 4) * (pool.shards > 1)
        return moved

    def _all_reduce(self, axis: str, size: float, calls: float = 1) -> float:
        return self._links[axis].all_reduce_s(size, calls, ring_only=self._work.config.train.deterministic)

    def _wire(self, axis: str) -> float:
        return self._sent[axis] / self._rate(axis)

    def _latency(self, axis: str) -> float:
        return self._links[axis].latency_s

    def _rate(self, axis: str) -> float:
        return self._links[axis].bytes_per_s


def _gathered_bytes(sent: float, ranks: int) -> float:
    return sent * (ranks + 1) / max(1, ranks - 1)


def beyond(seconds: float, cover: float) -> float:
    """Returns what is left of traffic that runs beside `cover` seconds of arithmetic."""
    return max(seconds - cover, 0)
