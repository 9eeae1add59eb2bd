"""How long a rank computes in a step: its matmuls, its attention, and its other passes over memory."""

import math
from typing import NamedTuple

from .block import BlockWork
from .experts import expert_works
from .hardware import Hardware
from .kernels import Kernels
from .mixers import mixer_cost
from .model import LayerCounts
from .work import Work

# A matmul of very few tokens takes as long as this many more would, and one of 16 times as many has the full rate.
IDLE_ROWS = {"cuda": 256, "cpu": 16}
LAUNCH_S = {"cuda": 4e-4, "cpu": 2e-4}  # The host takes this for one pass of a tile or a group of heads.
ROUND_LAUNCHES = 4  # A round of experts takes it this many times that, in both directions together.
NORM_PROJECTIONS = 5  # A QK norm that spans groups of heads takes so many more passes of the projections.
NOT_COMPILED = 3.5  # Plain code moves this many times the bytes of fused code.


class Passes(NamedTuple):
    """How often compiled code reads or writes each kind of a layer's tensors, outside its matmuls and attention."""

    stream: float = 0
    mixer_in: float = 0
    gate: float = 0
    mixer_out: float = 0
    ffn_in: float = 0
    ffn_out: float = 0

    def bytes(self, work: Work, block: BlockWork) -> float:
        features = sum(passes * linears.features for passes, linears in zip(self[1:], block.linears, strict=True))
        return self.stream * work.stream_bytes + features * work.tokens * work.value_bytes


# These counts follow the ledger's traces.
FORWARD = Passes(stream=9, mixer_in=2, gate=3, ffn_in=1, ffn_out=1)
BACKWARD = Passes(stream=13, mixer_in=2, gate=5, ffn_in=2, ffn_out=1)
RECOMPUTATION = Passes(stream=2, mixer_out=4)  # Its sums and copies come on top of a forward pass.
TILING = Passes(stream=4, mixer_in=4, mixer_out=2)
ALL_TO_ALL = Passes(mixer_in=4, mixer_out=4)
# These are the linears' inputs and outputs.
MATMUL_EDGES = Passes(stream=4, mixer_in=1, gate=1, mixer_out=1, ffn_in=1, ffn_out=1)
LOGIT_PASSES = {True: 3, False: 20}  # It depends on whether they are compiled.
HEAD_STREAM_PASSES = 30


class _Cost(NamedTuple):
    """The work of one micro-batch."""

    matmul_s: float = 0
    attention_s: float = 0
    linear_attention_s: float = 0
    moved_bytes: float = 0
    launches: float = 0


def arithmetic_seconds(work: Work, hardware: Hardware, kernels: Kernels) -> dict[str, float]:
    """Times the busiest rank of a pipeline, with padding and recomputation."""
    pp, layers = work.layout.pp, len(work.spec.layers)
    by_kind = [_blocks(work, block, count, hardware, kernels) for block, count in work.count()]
    by_kind += [
        _Cost(
            matmul_s=layers * each.matmul_seconds(hardware, bool(kernels.fp8), again),
            moved_bytes=layers * each.moved_bytes(bool(kernels.fp8), again),
            launches=layers * ROUND_LAUNCHES * each.rounds,
        )
        for each, layers, again in expert_works(work)
    ]
    shares = [sum(map(len, work.stages[rank::pp])) / layers for rank in range(pp)]

    def on_the_busiest(in_head: float, *in_blocks: float) -> float:
        return work.shape.micro_batches * max(max(shares) * sum(in_blocks), shares[-1] * sum(in_blocks) + in_head)

    cost = _Cost(*map(on_the_busiest, _head(work, hardware), *by_kind))
    seconds = {
        "matmuls": cost.matmul_s,
        "attention": cost.attention_s,
        "linear attention": cost.linear_attention_s,
        "elementwise": cost.moved_bytes / hardware.memory_bytes_per_s,
    }
    return seconds | {"launches": max(0, cost.launches * LAUNCH_S[work.device] - sum(seconds.values()))}


def _blocks(work: Work, block: BlockWork, count: LayerCounts, hardware: Hardware, kernels: Kernels) -> _Cost:
    """Adds up all layers of a kind, without their routed experts."""
    mixer, tiles = mixer_cost(work, block), work.tiles(work.memory.tile_tokens)
    mixing = {mixer.part: mixer.seconds(count, hardware, kernels)}
    return _Cost(
        matmul_s=_matmul_seconds(work, block, count, hardware, kernels),
        attention_s=mixing.get("attention", 0),
        linear_attention_s=mixing.get("linear attention", 0),
        moved_bytes=_moved_bytes(work, block, count) + _conversion_bytes(work, block, count, kernels),
        launches=4 * count.whole + count.recomputed * tiles * (3 + 4 * work.grouped(block).groups),
    )


def _matmul_flops(work: Work, weights: float, tokens: float, tiles: int = 1) -> float:
    idle = max(0, tiles * IDLE_ROWS[work.device] - tokens / 16)
    return 2 * weights * (tokens + idle)


def _head(work: Work, hardware: Hardware) -> _Cost:
    """Returns the cost of the output head, which only tokens that have a target reach."""
    table, targets = work.model.table.gathered, work.tokens * work.documents.target_share
    tiles = math.ceil(work.tiles(work.memory.loss_tile_tokens) * work.documents.target_share)
    flops = _matmul_flops(work, (2 if work.adapted else 3) * table, targets, tiles)
    logits = targets * table / work.spec.hidden_size * work.value_bytes
    moved = LOGIT_PASSES[work.compiled] * logits + HEAD_STREAM_PASSES * work.stream_bytes
    return _Cost(matmul_s=flops / hardware.matmul_flops(work.dtype), moved_bytes=moved)


def _matmul_seconds(work: Work, block: BlockWork, count: LayerCounts, hardware: Hardware, kernels: Kernels) -> float:
    """Adds up all layers of a kind. FP8 is for the blocks' own linears, and not for adapters."""
    layer, linears = block.layer, block.linear_weights
    tiles, groups = work.tiles(work.memory.tile_tokens), work.grouped(block).groups
    qkv, compressing = block.mixer_in.weights, block.unsplit.weights / work.layout.tp
    # A frozen weight has no gradient to work out.
    passes, adapters = (2, block.size.trained) if work.adapted else (3, 0)
    # Recomputation skips a last matmul where it can. Without attention's output, it projects Q, K and V once more.
    skipped = block.ffn_out.weights * layer.ends_in_matmul
    projections = (not layer.mixer.ends_in_matmul) + NORM_PROJECTIONS * (block.qk_norm_spans_heads and groups > 1)
    again = count.recomputed * (linears - skipped + qkv * projections + compressing)
    again += count.bare * (qkv + compressing) + work.replays(block) * linears

    def seconds(at_once: float, in_tiles: float, dtype: str) -> float:
        flops = _matmul_flops(work, at_once, work.tokens) + _matmul_flops(work, in_tiles, work.tokens, tiles)
        return flops / hardware.matmul_flops(dtype)

    dtype = "fp8" if kernels.fp8 else work.dtype
    in_linears = seconds(count.whole * passes * linears, count.recomputed * passes * linears + again, dtype)
    return in_linears + seconds(count.whole * 3 * adapters, count.recomputed * 4 * adapters, work.dtype)


def _moved_bytes(work: Work, block: BlockWork, count: LayerCounts) -> float:
    forward_passes = count.total + count.recomputed + work.replays(block)
    fused = forward_passes * FORWARD.bytes(work, block) + count.total * BACKWARD.bytes(work, block)
    moved = fused * (1 if work.compiled else NOT_COMPILED) + count.recomputed * RECOMPUTATION.bytes(work, block)
    moved += count.recomputed * (work.tiles(work.memory.tile_tokens) > 1) * TILING.bytes(work, block)
    moved += count.total * (work.layout.sp > 1) * ALL_TO_ALL.bytes(work, block)
    # Each further group of heads reads the stream to project it, and adds its part to the stream's gradient.
    further = count.whole * (work.overlapped(block).groups - 1) + count.recomputed * (work.grouped(block).groups - 1)
    return moved + further * Passes(stream=6).bytes(work, block)


def _conversion_bytes(work: Work, block: BlockWork, count: LayerCounts, kernels: Kernels) -> float:
    """For each matmul, an adapter adds to the output and 4 bits are unpacked. FP8's operands are cast."""
    size, edges, linears = work.value_bytes, MATMUL_EDGES.bytes(work, block), block.linear_weights
    adapted = sum(each.adapted for each in block.linears) / max(1, sum(each.number for each in block.linears))
    passes, tiles = 2 if work.adapted else 3, work.tiles(work.memory.tile_tokens)
    moved = (passes * count.total + count.recomputed) * 2 * edges * adapted
    moved += (passes * count.whole + (passes + 1) * count.recomputed * tiles) * linears * (size + 2) * work.packs
    if kernels.fp8:  # Inputs and gradients are cast once, to one layout or two, and weights for each use.
        moved += edges / size * (count.total * (size + passes - 1) + count.recomputed * (size + 1) / 2)
        moved += (2 * count.whole + 3 * count.recomputed * tiles) * linears * (size + 1)
    return moved
