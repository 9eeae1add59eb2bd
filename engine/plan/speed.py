"""How long a step takes: arithmetic at a share of the peak rate, and the traffic that it cannot hide."""

from typing import NamedTuple

from ...parallel_state.layout import AXES, Layout
from ..config.schema import Config
from .block import BlockWork
from .flops import document_flops
from .hardware import Hardware
from .model import LayerCounts
from .traffic import tp_collectives
from .work import Work

LATENCY_S = {"node": 1e-5, "network": 3e-5}  # Each collective pays it.
TP_HIDDEN = 0.3  # A column linear's backward pass runs its collectives beside matmuls.
OVERLAP_COST = 0.1  # Traffic beside arithmetic still takes some of the device.
RING_COST = 0.05  # A ring slows attention by this: its calls are smaller, and each round waits for the slowest rank.
HALF_RATE_ROWS = {"cuda": 256, "cpu": 16}  # A matmul of this many tokens runs at half the rate.
LAUNCH_S = {"cuda": 4e-4, "cpu": 2e-4}  # The host takes this for one pass of a tile or a group of heads.


def links(layout: Layout, ranks_per_node: int) -> dict[str, str]:
    """Tells whether each axis stays inside a node or crosses the network."""
    spans = {axis: layout.size(*AXES[i:]) for i, axis in enumerate(AXES)}
    spans["fsdp"] = spans.pop("dp")
    one_node = layout.world_size <= ranks_per_node
    return {axis: "node" if one_node or ranks_per_node % span == 0 else "network" for axis, span in spans.items()}


def useful_flops(config: Config) -> float:
    """Counts a step whose samples are single documents, as a run's `mfu` does."""
    return config.train.global_batch * document_flops(config, config.data.seq_len)


def step_seconds(work: Work, sent: dict[str, float], hardware: Hardware, ranks_per_node: int) -> dict[str, float]:
    """Returns the parts of a step's time. They add up."""
    layout, count, memory = work.layout, work.shape.micro_batches, work.memory
    seconds = _arithmetic(work, hardware)
    busy, link = sum(seconds.values()), links(layout, ranks_per_node)
    wire = {axis: size / _rate(work, axis, link[axis], hardware, ranks_per_node) for axis, size in sent.items()}
    calls = count * work.config.model.num_hidden_layers / layout.pp
    groups, tiles = work.head_groups, work.tiles(memory.tile_tokens)
    exchanging = wire["sp"] / groups if memory.overlap_groups else wire["sp"]
    # Gathered once a step, weights and gradients have only the first and last micro-batch to hide behind.
    cover = busy if memory.reshard_weights_layers or memory.reshard_gradients_layers else busy / count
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
        + _beside(wire["replicas"], busy / count / 2)
        + latency
        + _gather_latency(work, link["fsdp"], cover)
    )
    kept = (
        sum(n.with_attention * block.mixer_out.features for block, n in work.count()) * work.tokens * work.value_bytes
    )
    offloaded = memory.offload_activations * (memory.recompute_layers * work.stream_bytes + kept)
    to_host, held = hardware.host_link_gb_per_s * 1e9 * hardware.link_efficiency, work.held(0)
    seconds["offloading"] = _beside(2 * count * offloaded / layout.pp / to_host, busy / 2)
    seconds["offloading"] += memory.offload_optimizer * 8 * held.state / to_host
    # A weight and its state are read and written, and its gradient is read twice.
    seconds["optimizer"] = (16 * held.trained / work.shards + 8 * held.state) / (hardware.memory_gb_per_s * 1e9)
    seconds["pipeline bubble"] = busy * (layout.pp - 1) / (count * work.config.parallel.pp_interleave)
    return seconds


class _Cost(NamedTuple):
    """The work of one micro-batch. FLOPs in FP8 count for as many in the run's dtype as take the same time."""

    matmul_flops: float = 0
    attention_flops: float = 0
    moved_bytes: float = 0
    launches: float = 0


def _arithmetic(work: Work, hardware: Hardware) -> dict[str, float]:
    """Times the busiest rank of a pipeline, with padding and recomputation."""
    pp, layers, size = work.layout.pp, len(work.spec.layers), work.value_bytes
    peak, bandwidth = hardware.peak_flops("bf16" if size == 2 else "fp32"), hardware.memory_gb_per_s * 0.8e9
    in_fp8 = work.config.kernels.fp8 not in ("off", "emulated") and hardware.fp8_tflops
    by_kind = [_block_cost(work, *kind, fp8_share=peak / (1e12 * in_fp8) if in_fp8 else None) for kind in work.count()]
    tiles = work.tiles(work.memory.loss_tile_tokens)
    logits = work.tokens * work.model.table.gathered / work.spec.hidden_size * (5 * size if work.compiled else 40)
    head = _Cost(
        matmul_flops=_matmuls(work, (2 if work.adapted else 3) * work.model.table.gathered, tiles),
        moved_bytes=logits + 12 * work.model.table.trained * tiles,
    )
    shares = [sum(map(len, work.stages[rank::pp])) / layers for rank in range(pp)]

    def on_the_busiest(in_head: float, *in_blocks: float) -> float:
        return work.shape.micro_batches * max(max(shares) * sum(in_blocks), shares[-1] * sum(in_blocks) + in_head)

    cost = _Cost(*map(on_the_busiest, head, *by_kind))
    seconds = {
        "matmuls": cost.matmul_flops / peak / hardware.matmul_efficiency,
        "attention": cost.attention_flops / peak / hardware.attention_efficiency,
        "elementwise": cost.moved_bytes / bandwidth,
    }
    return seconds | {"launches": max(0, cost.launches * LAUNCH_S[work.device] - sum(seconds.values()))}


def _matmuls(work: Work, weights: float, tiles: int) -> float:
    return 2 * weights * (work.tokens + tiles * HALF_RATE_ROWS[work.device])


def _block_cost(work: Work, block: BlockWork, count: LayerCounts, fp8_share: float | None) -> _Cost:
    """Adds up all layers of a kind. FP8 is for the blocks' own linears, and takes `fp8_share` of their time."""
    layer, hidden, size, ring = block.layer, work.spec.hidden_size, work.value_bytes, work.layout.ring
    tiles, groups, linears = work.tiles(work.memory.tile_tokens), work.grouped(block).groups, block.linear_weights
    # A frozen weight has no gradient to work out.
    passes, adapters = (2, block.size.trained) if work.adapted else (3, 0)
    share, qkv = fp8_share or 1, hidden * block.mixer_in.features
    once = share * passes * linears + 3 * adapters
    # Recomputation skips a last matmul where it can. Without attention's output, it projects Q, K and V once more.
    skipped = hidden * block.ffn_out.features * layer.ends_in_matmul
    projections = (not layer.mixer.ends_in_matmul) + 5 * (block.qk_norm_spans_heads and groups > 1)
    again = share * (linears - skipped + qkv * projections) + adapters
    matmuls = _matmuls(work, count.whole * once, 1)
    matmuls += _matmuls(
        work, share * (count.bare * qkv + work.replays(block) * linears) + count.recomputed * (once + again), tiles
    )

    own_heads = block.heads(1).attended.query / layer.mixer.num_heads
    attention = work.shape.rows * layer.mixer.flops(work.config.data.seq_len) * own_heads / ring
    attention *= (count.total + (count.bare + work.replays(block)) / 3) * (1 + RING_COST * (ring > 1))

    ffn_features = block.ffn_in.features + block.ffn_out.features
    elementwise = 30 * work.stream_bytes + work.tokens * size * (4 * ffn_features + 6 * block.mixer_in.features)
    moved = elementwise * (count.total + (1 + groups / 8) * count.recomputed / 2) * (1 if work.compiled else 3.5)
    moved += count.total * (4 * block.size.gathered + 10 * block.size.trained)
    moved += 12 * block.size.trained * count.recomputed * (tiles > 1 or groups > 1) * tiles
    # For each matmul, an adapter adds to the output, 4 bits are unpacked, and FP8's operands are measured and cast.
    edges = work.tokens * (6 * hidden + ffn_features + 2 * block.mixer_in.features)  # These are the inputs and outputs.
    adapted = sum(each.adapted for each in block.linears) / max(1, sum(each.number for each in block.linears))
    for uses, calls in ((passes * count.whole, 1), ((passes + 1) * count.recomputed, tiles)):
        moved += uses * (edges * 2 * size * adapted + calls * linears * (size + 2) * work.packs)
        moved += uses * (edges / 2 + calls * linears) * (2 * size + 1) * bool(fp8_share)
    return _Cost(matmuls, attention, moved, launches=4 * count.whole + count.recomputed * tiles * (3 + 4 * groups))


def _rate(work: Work, axis: str, link: str, hardware: Hardware, ranks_per_node: int) -> float:
    """Returns the bytes a second that a rank can send along an axis."""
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
        * (3 * work.shape.micro_batches if work.memory.reshard_weights_layers else 2)
    )
    return _beside(calls * (work.shards - 1) * LATENCY_S[link] / 10, cover)


def _beside(seconds: float, cover: float) -> float:
    """Returns what is left of traffic that runs beside `cover` seconds of arithmetic."""
    return max(seconds - cover, 0) + OVERLAP_COST * min(seconds, cover)
