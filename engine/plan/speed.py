"""How long a step takes: arithmetic at a share of the peak rate, and the traffic that it cannot hide."""

from ...parallel_state.layout import AXES, Layout
from ..config.schema import Config
from .flops import document_pairs, step_flops
from .hardware import Hardware
from .traffic import tp_collectives
from .work import Work

LATENCY_S = {"node": 1e-5, "network": 3e-5}  # of one collective
TP_HIDDEN = 0.3  # a column linear's backward pass runs its collectives beside matmuls
OVERLAP_COST = 0.1  # traffic beside arithmetic still takes some of the device
RING_COST = 0.05  # of attention: the kernel's calls are smaller, and each round waits for the slowest rank
HALF_RATE_ROWS = {"cuda": 256, "cpu": 16}  # a matmul of this many tokens runs at half the rate
LAUNCH_S = {"cuda": 4e-4, "cpu": 2e-4}  # the host's time for one pass of a tile or a group of heads


def links(layout: Layout, ranks_per_node: int) -> dict[str, str]:
    """Whether each axis stays inside a node or crosses the network."""
    spans = {axis: layout.size(*AXES[i:]) for i, axis in enumerate(AXES)}
    spans["fsdp"] = spans.pop("dp")
    one_node = layout.world_size <= ranks_per_node
    return {axis: "node" if one_node or ranks_per_node % span == 0 else "network" for axis, span in spans.items()}


def useful_flops(config: Config) -> float:
    """Of a step whose samples are single documents, counted as a run's `mfu` counts them."""
    pairs = document_pairs(config.model, config.data.seq_len)
    return step_flops(config, config.step_tokens, config.train.global_batch * pairs)


def step_seconds(work: Work, sent: dict[str, float], hardware: Hardware, ranks_per_node: int) -> dict[str, float]:
    """The parts of a step's time. They add up."""
    layout, count, memory = work.layout, work.shape.micro_batches, work.memory
    seconds = _arithmetic(work, hardware)
    busy, link = sum(seconds.values()), links(layout, ranks_per_node)
    wire = {axis: size / _rate(work, axis, link[axis], hardware, ranks_per_node) for axis, size in sent.items()}
    calls = count * work.config.model.num_hidden_layers / layout.pp
    groups, tiles = work.heads(True).groups, work.tiles(memory.tile_tokens)
    if not memory.recompute_layers:
        groups = work.overlapped.groups
    exchanging = wire["sp"] / groups if memory.overlap_groups else wire["sp"]
    # Gathered once a step, weights and gradients have only the first and last micro-batch to hide behind.
    cover = busy if memory.reshard else 0 if layout.pp > 1 else busy / count
    ring_cover = seconds["attention"] * (1 if work.config.parallel.ring_mode == "p2p" else 1 / layout.ring)
    latency = (layout.tp > 1) * count * tp_collectives(work) * tiles / layout.pp * LATENCY_S[link["tp"]]
    latency += (
        calls * groups * (4 * (layout.sp > 1) * LATENCY_S[link["sp"]] + 3 * (layout.ring - 1) * LATENCY_S[link["ring"]])
    )
    seconds["traffic"] = (
        (1 - TP_HIDDEN) * wire["tp"]
        + exchanging
        + _beside(wire["ring"], ring_cover)
        + _beside(wire["pp"], busy)
        + _beside(wire["fsdp"], cover)
        + _beside(wire["replicas"], 0 if layout.pp > 1 else busy / count / 2)
        + latency
        + _gather_latency(work, link["fsdp"], cover)
    )
    kinds = work.kinds(range(work.config.model.num_hidden_layers))
    kept = work.heads(True).projected.query * work.tokens * work.config.model.head_size * work.value_bytes
    parked = memory.offload_activations * (memory.recompute_layers * work.stream_bytes + kinds.with_attention * kept)
    to_host = hardware.host_link_gb_per_s * 1e9 * hardware.link_efficiency
    shard = work.trained.of(work.part(0)) / work.shards
    seconds["offloading"] = _beside(2 * count * parked / layout.pp / to_host, busy / 2)
    seconds["offloading"] += memory.offload_optimizer * 16 * shard / to_host
    seconds["optimizer"] = 32 * shard / (hardware.memory_gb_per_s * 1e9)
    seconds["pipeline bubble"] = busy * (layout.pp - 1) / (count * work.config.parallel.pp_interleave)
    return seconds


def _arithmetic(work: Work, hardware: Hardware) -> dict[str, float]:
    """On the busiest rank of a pipeline, with padding and recomputation."""
    config, layout, memory, size = work.config, work.layout, work.memory, work.value_bytes
    model, units, count = config.model, work.units, work.shape.micro_batches
    kinds, layers = work.kinds(range(model.num_hidden_layers)), model.num_hidden_layers
    peak, bandwidth = hardware.peak_flops("bf16" if size == 2 else "fp32"), hardware.memory_gb_per_s * 0.8e9
    tiles, groups = work.tiles(memory.tile_tokens), work.heads(True).groups

    def matmuls(passes: float, parameters: float, tiles: int) -> float:
        return 2 * passes * parameters * (work.tokens + tiles * HALF_RATE_ROWS[work.device]) / peak

    # Recomputation leaves out the down projection; without attention's output, it projects Q, K and V once more.
    down = model.hidden_size * model.intermediate_size / layout.tp
    projected = work.heads(False).projected
    qkv = (projected.query + 2 * projected.kv) * model.head_size * model.hidden_size
    # A frozen weight has no gradient to work out. FP8 is for the blocks' own linears, not for adapters or the head.
    passes, adapters = (2, work.trained.block) if work.adapted else (3, 0)
    in_fp8 = config.kernels.fp8 not in ("off", "emulated") and hardware.fp8_tflops
    cost = peak / (1e12 * in_fp8) if in_fp8 else 1
    once = cost * passes * work.linears + 3 * adapters
    again = cost * (work.linears - down + qkv * model.qk_norm) + adapters
    blocks = matmuls(kinds.whole, once, 1) + matmuls(kinds.bare, cost * qkv, tiles)
    blocks += matmuls(memory.recompute_layers, once + again, tiles)
    head = matmuls(passes, units.vocabulary, work.tiles(memory.loss_tile_tokens))

    features = work.heads(False).attended.query * model.head_size
    pairs = document_pairs(config.model, config.data.seq_len)
    attention = 4 * work.shape.rows * pairs / layout.ring * features * (3 + kinds.bare / layers) / peak
    attention *= 1 + RING_COST * (layout.ring > 1)

    width = 30 * work.stream_bytes + work.tokens * size * (12 * down + 6 * qkv) / model.hidden_size
    moved = width * (layers + (1 + groups / 8) * memory.recompute_layers / 2) * (1 if work.compiled else 3.5)
    moved += 4 * layers * units.block
    moved += work.trained.block * (10 * layers + 12 * memory.recompute_layers * (tiles > 1 or groups > 1) * tiles)
    # For each matmul, an adapter adds to the output, 4 bits are unpacked, and FP8's operands are measured and cast.
    edges = work.tokens * (6 * model.hidden_size + (3 * down + 2 * qkv) / model.hidden_size)  # inputs and outputs
    for uses, calls in ((passes * kinds.whole, 1), ((passes + 1) * memory.recompute_layers, tiles)):
        weights = calls * work.linears
        moved += uses * (edges * 2 * size * len(work.adapted) / 7 + weights * (size + 2) * work.packs)
        moved += uses * (edges / 2 + weights) * (2 * size + 1) * bool(in_fp8)
    logits = work.tokens * units.vocabulary / model.hidden_size * (5 * size if work.compiled else 40)
    logits += 12 * work.trained.vocabulary * work.tiles(memory.loss_tile_tokens)
    launches = 4 * kinds.whole + memory.recompute_layers * tiles * (3 + 4 * groups)

    def busiest(in_blocks: float, in_head: float) -> float:
        by_rank = [sum(map(len, work.stages[rank :: layout.pp])) / layers * in_blocks for rank in range(layout.pp)]
        return count * max(*by_rank, by_rank[-1] + in_head)

    seconds = {
        "matmuls": busiest(blocks, head) / hardware.matmul_efficiency,
        "attention": busiest(attention, 0) / hardware.attention_efficiency,
        "elementwise": busiest(moved, logits) / bandwidth,
    }
    return seconds | {"launches": max(0, busiest(launches * LAUNCH_S[work.device], 0) - sum(seconds.values()))}


def _rate(work: Work, axis: str, link: str, hardware: Hardware, ranks_per_node: int) -> float:
    """Bytes a second that a rank can send along an axis."""
    rate = hardware.node_link_gb_per_s
    if link == "network":
        # A gather or a sum crosses the network once for the ranks of a group that share a node.
        inside = {"tp": 1, "fsdp": work.layout.tp, "replicas": work.layout.tp * work.shards}.get(axis, ranks_per_node)
        rate = min(rate, hardware.network_gb_per_s * max(1, ranks_per_node // inside))
    return rate * 1e9 * hardware.link_efficiency


def _gather_latency(work: Work, link: str, cover: float) -> float:
    """A gather passes through every rank of its group, which is why very wide sharding wants replicas."""
    calls = (
        work.config.model.num_hidden_layers
        / work.layout.pp
        * (3 * work.shape.micro_batches if work.memory.reshard else 2)
    )
    return _beside(calls * (work.shards - 1) * LATENCY_S[link] / 10, cover)


def _beside(seconds: float, cover: float) -> float:
    """What is left of traffic that runs beside `cover` seconds of arithmetic."""
    return max(seconds - cover, 0) + OVERLAP_COST * min(seconds, cover)
