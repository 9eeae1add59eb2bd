"""How long a step takes: its arithmetic, the wait for the slowest rank, and the traffic that it cannot hide."""

from typing import Literal

from ...parallel_state.layout import AXES, Layout
from ..config.schema import Config
from .arithmetic import arithmetic_seconds
from .documents import Documents
from .experts import expert_works
from .flops import token_flops
from .hardware import Hardware
from .kernels import Kernels
from .mixers import mixer_cost
from .spreading import balances, slowest_data_rank
from .traffic import FSDP_AXES, tp_collectives
from .work import Work

LATENCY_S = {"node": 1e-5, "network": 3e-5}  # Each collective pays it.
HOP_SHARE = 0.1  # A gather passes through every rank of its group, and each adds this share of that.
TP_EXPOSED = 0.4  # The rest of tp's traffic travels beside slices of its matmuls.
FORWARD_SHARE = 1 / 3  # The forward pass is this much of the arithmetic.
UPDATE_BYTES = 20  # A master weight is read and written, and so is its gradient, after one more read for the norm.
# Without a fused kernel, a matrix's shard takes these bytes more, and is read or written this often on its way.
MATRIX_BYTES, MATRIX_COPIES = 28, 12


def links(layout: Layout, ranks_per_node: int) -> dict[str, Literal["node", "network"]]:
    """Tells whether each axis stays inside a node or crosses the network."""
    spans = {axis: layout.size(*AXES[i:]) for i, axis in enumerate(AXES)}
    spans |= dict.fromkeys([*FSDP_AXES, "optimizer"], spans.pop("dp")) | {"ep": layout.ep}
    one_node = layout.world_size <= ranks_per_node
    return {axis: "node" if one_node or ranks_per_node % span == 0 else "network" for axis, span in spans.items()}


def useful_flops(config: Config, documents: Documents | None = None) -> float:
    """Counts a step as a run's `mfu` does. By default each sample is one document."""
    spec, documents = config.model.spec, documents or Documents.whole(config.data.seq_len)
    tokens = documents.lengths.sum() / len(documents.samples)
    a_sample = tokens * token_flops(spec, config.lora.adapters) + documents.mixing_flops(spec).mean()
    return config.train.global_batch * float(a_sample)


def step_seconds(
    work: Work, sent: dict[str, float], hardware: Hardware, kernels: Kernels, ranks_per_node: int
) -> dict[str, float]:
    """Returns the parts of a step's time. They add up."""
    count, memory_rate = work.shape.micro_batches, hardware.memory_bytes_per_s
    seconds = arithmetic_seconds(work, hardware, kernels)
    busy, attention = sum(seconds.values()), seconds["attention"]
    traffic = _Traffic(work, sent, hardware, ranks_per_node)
    exchanging, skew = traffic.ep(kernels)
    updated = sum(UPDATE_BYTES * pool.held(0).trained / pool.shards + 8 * pool.held(0).state for pool in work.pools)
    return seconds | {
        "uneven work": (work.spreading.imbalance - 1) * busy + (_slowest_data_rank(work) - 1) * attention,
        "traffic": traffic.in_memory()
        + traffic.tp()
        + sum(traffic.sp(part, seconds[part]) for part in ("attention", "linear attention"))
        + traffic.ring(attention)
        + traffic.pp(busy)
        + exchanging,
        "skewed routing": skew,
        "sharding": traffic.sharding(busy),
        "offloading": _offloading(work, hardware, busy),
        "optimizer": updated / memory_rate + sum(traffic.on_matrices(pool) for pool in work.pools),
        "pipeline bubble": busy * (work.layout.pp - 1) / (count * work.config.parallel.pp_interleave),
    }


def _slowest_data_rank(work: Work) -> float:
    if len(work.documents.samples) == 1:
        return 1
    memory, shape, ranks = work.memory, work.shape, work.layout.size("replicas", "dp")
    meet = work.layout.dp > 1 and bool(memory.reshard_weights_layers or memory.reshard_gradients_layers)
    return slowest_data_rank(work.documents, work.spec, ranks, shape, balances(work.config), meet)


def _offloading(work: Work, hardware: Hardware, busy: float) -> float:
    """Activations leave beside the forward pass and return beside the backward pass. Nothing hides the optimizer's."""
    memory, to_host = work.memory, hardware.link_bytes_per_s("host")
    kept = (
        sum(n.with_attention * block.mixer_out.features for block, n in work.count()) * work.tokens * work.value_bytes
    )
    a_micro_batch = memory.recompute_layers * work.stream_bytes + kept
    each_way = memory.offload_activations * work.shape.micro_batches * a_micro_batch / work.layout.pp
    waits = (_beyond(each_way / to_host, share * busy) for share in (FORWARD_SHARE, 1 - FORWARD_SHARE))
    state = memory.offload_optimizer * 8 * sum(pool.held(0).state for pool in work.pools)
    return sum(waits) + 2 * each_way / hardware.memory_bytes_per_s + state / to_host


class _Traffic:
    """Each method returns the seconds that something adds to a step."""

    def __init__(self, work: Work, sent: dict[str, float], hardware: Hardware, ranks_per_node: int) -> None:
        self._work, self._sent, self._hardware, self._ranks_per_node = work, sent, hardware, ranks_per_node
        self._links = links(work.layout, ranks_per_node)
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
                own = wire * exposed + _beyond(wire * (1 - exposed), mixing)
                seconds += own * layers / sum(each.total for _, each in kinds)
                seconds += passes * layers * 4 * groups * exposed * self._latency("sp")
        return seconds

    def ring(self, attention: float) -> float:
        work = self._work
        cover = attention * (1 if work.config.parallel.ring_mode == "p2p" else 1 / work.layout.ring)
        rounds = self._layer_passes * work.head_groups * 3 * (work.layout.ring - 1)
        return _beyond(self._wire("ring"), cover) + rounds * self._latency("ring")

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
            own = _beyond(exposed, in_memory) + _beyond(forward + backward - exposed, busy)
            own += 4 * self._latency("ep") * (ep > 1)
            waits, skew = waits + passes * own, skew + passes * (each.skew - 1) * (busy + own)
        return waits, skew

    def pp(self, busy: float) -> float:
        return _beyond(self._wire("pp"), busy)

    def on_matrices(self, pool: Work) -> float:
        """Returns the time of Muon or GaLore besides their passes over the state. Most of their traffic is hidden."""
        work, own, hardware = self._work, pool.matrices(0), self._hardware
        if not own.held:
            return 0
        busy, a_value = (
            own.flops / hardware.matmul_flops(work.matrix_dtype),
            work.matrix_bytes / self._rate("optimizer"),
        )
        broadcast = own.held * (work.layout.replicas > 1) * work.matrix_bytes / self._rate("replicas")
        copies = own.held * (MATRIX_BYTES + MATRIX_COPIES * work.matrix_bytes) / hardware.memory_bytes_per_s
        return busy + copies + own.exposed * a_value + _beyond((own.sent - own.exposed) * a_value, busy) + broadcast

    def sharding(self, busy: float) -> float:
        """A layer's collectives hide behind its neighbour's work. The embedding's have no neighbour."""
        work, memory, count = self._work, self._work.memory, self._work.shape.micro_batches
        layers, table = len(work.spec.layers), work.model.table
        pools = [(axis, pool, pool.held(0)) for axis, pool in zip(FSDP_AXES, work.pools, strict=False)]
        forward, backward = busy / count * FORWARD_SHARE, busy / count * (1 - FORWARD_SHARE)
        # A mean layer is gathered and reduced this often in a step. The tables go with the last layer.
        regathers = count * memory.reshard_weights_layers / layers
        gathers = 1 + (count - 1) * memory.reshard_weights_layers / layers
        reductions = 1 + (count - 1) * memory.reshard_gradients_layers / layers
        table_gathers = count if memory.reshard_weights_layers else 1
        table_reductions = count if memory.reshard_gradients_layers else 1

        calls = sum(n.total * sum(each.number for each in block.linears) for block, n in work.count()) / work.layout.pp
        latency = calls * (work.shards - 1) * HOP_SHARE * self._latency("fsdp")
        a_byte = (1 - 1 / work.shards) / self._rate("fsdp")
        gather = reduction = latency
        for axis, pool, whole in pools:
            gather += work.value_bytes * whole.gathered * (1 - 1 / pool.shards) / self._rate(axis)
            reduction += 4 * whole.trained * (1 - 1 / pool.shards) / self._rate(axis)
        both = min(regathers, reductions)
        waits = gathers * _beyond(gather, forward) + both * _beyond(gather + reduction, backward)
        waits += (regathers - both) * _beyond(gather, backward) + (reductions - both) * _beyond(reduction, backward)
        waits += table_gathers * work.value_bytes * table.gathered * a_byte
        waits += 4 * table.trained * a_byte + (table_reductions - 1) * _beyond(
            4 * table.trained * a_byte, forward / layers
        )
        waits += _beyond(self._wire("replicas"), backward)

        # A shard is cast for each gather, reduced shards are added up, and a lookup's gradient starts as zeros.
        casts = (gathers + regathers) * (4 + work.value_bytes) * (work.value_bytes < 4)
        moved = table_reductions * 4 * table.trained * (not work.spec.tied) + self._sent["replicas"]
        for axis, pool, whole in pools:
            sums = (reductions - 1) * 12 * (pool.shards > 1)
            moved += (casts + sums) * whole.trained / pool.shards + _gathered_bytes(self._sent[axis], pool.shards)
        return waits + moved / self._hardware.memory_bytes_per_s

    def _wire(self, axis: str) -> float:
        return self._sent[axis] / self._rate(axis)

    def _latency(self, axis: str) -> float:
        return LATENCY_S[self._links[axis]]

    def _rate(self, axis: str) -> float:
        """Returns the bytes a second that a rank can send along an axis."""
        work, rate = self._work, self._hardware.link_bytes_per_s("node")
        if self._links[axis] == "node":
            return rate
        if axis == "ep":  # Only the tokens for other nodes cross it.
            far = 1 - (min(work.layout.ep - 1, self._ranks_per_node) - 1) / max(1, work.layout.ep - 1)
            return min(rate, self._hardware.link_bytes_per_s("network") / far)
        # A gather or a sum crosses the network once for the ranks of a group that share a node.
        inside = {
            "tp": 1,
            "fsdp": work.layout.tp,
            "expert_fsdp": work.layout.ep,
            "replicas": work.layout.tp * work.shards,
        }
        sharers = max(1, self._ranks_per_node // inside.get(axis, self._ranks_per_node))
        return min(rate, sharers * self._hardware.link_bytes_per_s("network"))


def _gathered_bytes(sent: float, ranks: int) -> float:
    return sent * (ranks + 1) / max(1, ranks - 1)


def _beyond(seconds: float, cover: float) -> float:
    """Returns what is left of traffic that runs beside `cover` seconds of arithmetic."""
    return max(seconds - cover, 0)
