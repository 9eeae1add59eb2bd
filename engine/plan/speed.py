"""How long a step takes: its arithmetic, the wait for the slowest rank, and the traffic that it cannot hide."""

from ..config.schema import Config
from .arithmetic import arithmetic_seconds
from .documents import Documents
from .experts import expert_works
from .flops import token_flops
from .hardware import Hardware
from .kernels import Kernels
from .mixers import mixer_cost
from .network import SMALL_MESSAGE_SHARE, Link
from .spreading import balances, slowest_data_rank
from .traffic import FSDP_AXES, OPTIMIZER_LINKS, network_traffic, tp_collectives
from .work import Work

TP_EXPOSED = 0.4  # The rest of tp's traffic travels beside slices of its matmuls.
WAITING_SHARE = 16 / 132  # It is assumed: a collective holds this share of a GPU's multiprocessors while it waits.
FORWARD_SHARE = 1 / 3  # The forward pass is this much of the arithmetic.
UPDATE_BYTES = 20  # A master weight is read and written, and so is its gradient, after one more read for the norm.
# Without a fused kernel, a matrix's shard takes these bytes more, and is read or written this often on its way.
MATRIX_BYTES, MATRIX_COPIES = 28, 12


def useful_flops(config: Config, documents: Documents | None = None) -> float:
    """Counts a step as a run's `mfu` does. By default each sample is one document."""
    spec, documents = config.model.spec, documents or Documents.whole(config.data.seq_len)
    tokens = documents.lengths.sum() / len(documents.samples)
    a_sample = tokens * token_flops(spec, config.lora.adapters) + documents.mixing_flops(spec).mean()
    return config.train.global_batch * float(a_sample)


def step_seconds(
    work: Work, sent: dict[str, float], hardware: Hardware, kernels: Kernels, links: dict[str, Link]
) -> dict[str, float]:
    """Returns the parts of a step's time. They add up."""
    count, memory_rate = work.shape.micro_batches, hardware.memory_bytes_per_s
    seconds = arithmetic_seconds(work, hardware, kernels)
    busy, attention = sum(seconds.values()), seconds["attention"]
    traffic = _Traffic(work, sent, hardware, links)
    exchanging, skew = traffic.ep(kernels)
    updated = sum(UPDATE_BYTES * pool.held(0).trained / pool.shards + 8 * pool.held(0).state for pool in work.pools)
    seconds |= {
        "uneven work": (work.spreading.imbalance - 1) * busy + (_slowest_data_rank(work) - 1) * attention,
        "traffic": traffic.in_memory()
        + traffic.tp()
        + sum(traffic.sp(part, seconds[part]) for part in ("attention", "linear attention"))
        + traffic.ring(attention)
        + traffic.pp(busy)
        + traffic.totals()
        + exchanging,
        "skewed routing": skew,
        "sharding": traffic.sharding(busy),
        "offloading": _offloading(work, hardware, busy),
        "optimizer": updated / memory_rate + sum(map(traffic.on_matrices, work.pools, OPTIMIZER_LINKS)),
        "pipeline bubble": busy * (work.layout.pp - 1) / (count * work.config.parallel.pp_interleave),
    }
    # Each axis has been hidden by itself, but all share one network adapter.
    on_the_network = sum(network_traffic(work, sent, links).values()) / hardware.link_bytes_per_s("network")
    seconds["traffic"] += _beyond(on_the_network, sum(seconds.values()))
    return seconds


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
                own = wire * exposed + _beyond(wire * (1 - exposed), mixing)
                seconds += own * layers / sum(each.total for _, each in kinds)
                seconds += passes * layers * 4 * groups * exposed * self._latency("sp")
        return seconds

    def ring(self, attention: float) -> float:
        work = self._work
        cover = attention * (1 if work.config.parallel.ring_mode == "p2p" else 1 / work.layout.ring)
        link, passes = self._links["ring"], self._layer_passes * work.head_groups * 3
        a_pass = link.latency_s if link.pattern == "ring" else (work.layout.ring - 1) * link.send_latency_s
        return _beyond(self._wire("ring"), cover) + passes * a_pass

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
            own += 4 * self._latency("ep")
            waits, skew = waits + passes * own, skew + passes * (each.skew - 1) * (busy + own)
        return waits, skew

    def pp(self, busy: float) -> float:
        """Nothing hides the sends that fill the pipeline, and those that drain it."""
        a_send = self._latency("pp") + self._work.stream_bytes / self._rate("pp")
        return _beyond(self._wire("pp"), busy) + 2 * (self._work.layout.pp - 1) * a_send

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
        return busy + copies + exposed + _beyond(exchange - exposed, busy) + broadcast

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

        gather = reduction = waiting = units = 0.0
        for axis, pool, whole in pools:
            a_byte, a_call = (1 - 1 / pool.shards) / self._rate(axis), self._latency(axis) / work.layout.pp
            calls = pool.model.block_collectives
            gather += work.value_bytes * whole.gathered * a_byte + calls.gathers * a_call
            reduction += 4 * whole.trained * a_byte + calls.reductions * a_call
            waiting += ((gathers + regathers) * calls.gathers + reductions * calls.reductions) * a_call
            units += calls.reducing_layers / work.layout.pp
        both = min(regathers, reductions)
        waits = gathers * _beyond(gather, forward) + both * _beyond(gather + reduction, backward)
        waits += (regathers - both) * _beyond(gather, backward) + (reductions - both) * _beyond(reduction, backward)
        waits += WAITING_SHARE * min(waiting, busy) * (self._hardware.device == "cuda")

        a_byte, a_call = (1 - 1 / work.shards) / self._rate("fsdp"), self._latency("fsdp")
        table_reduction = 4 * table.trained * a_byte + a_call * bool(table.trained)
        waits += table_gathers * (work.value_bytes * table.gathered * a_byte + a_call)
        waits += table_reduction + (table_reductions - 1) * _beyond(table_reduction, forward / layers)

        # Replicas sum a layer's shards in the last backward pass, where FSDP leaves them the network.
        in_blocks = sum(whole.trained / pool.shards for _, pool, whole in pools) - table.trained / work.shards
        left = backward - reduction * (self._links["fsdp"].name == "network")
        waits += _beyond(self._all_reduce("replicas", 4 * in_blocks, units), max(left, 0))
        waits += self._all_reduce("replicas", 4 * table.trained / work.shards)

        # A shard is cast for each gather, reduced shards are added up, and a lookup's gradient starts as zeros.
        casts = (gathers + regathers) * (4 + work.value_bytes) * (work.value_bytes < 4)
        moved = table_reductions * 4 * table.trained * (not work.spec.tied) + self._sent["replicas"]
        for axis, pool, whole in pools:
            sums = (reductions - 1) * 12 * (pool.shards > 1)
            moved += (casts + sums) * whole.trained / pool.shards + _gathered_bytes(self._sent[axis], pool.shards)
            # Weights that share a collective are copied out of it, and their gradients into it.
            moved += 2 * whole.bundled * ((gathers + regathers) * work.value_bytes + reductions * 4) * (pool.shards > 1)
        return waits + moved / self._hardware.memory_bytes_per_s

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


def _beyond(seconds: float, cover: float) -> float:
    """Returns what is left of traffic that runs beside `cover` seconds of arithmetic."""
    return max(seconds - cover, 0)
