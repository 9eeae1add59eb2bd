"""The bytes that a rank sends in a step. `docs/estimates.md` has the main formulas, and a test counts real ranks'."""

from typing import NamedTuple

from .block import BlockWork, Footprint
from .experts import expert_works
from .mixers import mixer_cost
from .model import LayerCounts
from .network import Link
from .work import Work

FSDP_AXES = "fsdp", "expert_fsdp"  # They go with `Work.pools`, as do the links below.
OPTIMIZER_LINKS = "optimizer", "expert_optimizer"


class _Collectives(NamedTuple):
    """It counts tp's collectives for each of `BlockWork.linears`, over all layers of a kind."""

    mixer_in: int
    gate: int
    mixer_out: int
    ffn_in: int
    ffn_out: int


def traffic(work: Work) -> dict[str, float]:
    """Returns the mean rank's bytes by axis. `fsdp` is dp × ring × sp, and `expert_fsdp` is that × tp ÷ ep."""
    layout, spec, batches = work.layout, work.spec, work.shape.micro_batches
    mixers = [(mixer_cost(work, block), count) for block, count in work.count()]
    tied_twice = spec.tied and layout.pp > 1
    table_gradient = 0 if work.adapted else 4 * spec.vocab_size * spec.hidden_size / layout.tp / work.shards
    # A pipeline's ranks share these totals out between them.
    totals = {
        "tp": _tp(work) if layout.tp > 1 else 0,
        "sp": batches * sum(each.exchanged(count) for each, count in mixers) if layout.sp > 1 else 0,
        "ring": batches * sum(each.on_the_ring(count) for each, count in mixers) if layout.ring > 1 else 0,
        "pp": 2 * (len(work.stages) - 1) * batches * work.stream_bytes + tied_twice * 2 * table_gradient,
        "replicas": 0,
    }
    for axis, pool in zip(FSDP_AXES, work.pools, strict=False):
        ends = pool.model.mean_table * (1 if spec.tied and not tied_twice else 2) + pool.model.final_norm
        whole = pool.model.mean_size(range(len(spec.layers))) + ends
        totals[axis] = (1 - 1 / pool.shards) * _fsdp(pool, whole, ends)
        totals["replicas"] += 2 * (1 - 1 / layout.replicas) * 4 * (whole.trained / pool.shards + whole.gaps)
    if matrices := [each for pool in work.pools for rank in range(layout.pp) if (each := pool.matrices(rank)).held]:
        totals["optimizer"] = work.matrix_bytes * sum(each.sent for each in matrices)
        totals["replicas"] += work.matrix_bytes * sum(each.held for each in matrices) * (1 - 1 / layout.replicas)
    if experts := expert_works(work):
        totals["ep"] = batches * sum(n * each.sent_bytes(1 + again, 1) for each, n, again in experts)
    return {axis: total / layout.pp for axis, total in totals.items()}


def network_traffic(work: Work, sent: dict[str, float], links: dict[str, Link]) -> dict[str, float]:
    """Returns those of each axis's bytes that leave the mean rank's node."""
    shares = {axis: links[axis].network_share for axis in sent}
    if sent.get("optimizer"):
        by_pool = [sum(pool.matrices(rank).sent for rank in range(work.layout.pp)) for pool in work.pools]
        crossing = (size * links[name].network_share for size, name in zip(by_pool, OPTIMIZER_LINKS, strict=False))
        shares["optimizer"] = sum(crossing) / sum(by_pool)
    return {axis: size * shares[axis] for axis, size in sent.items()}


def _fsdp(work: Work, whole: Footprint, ends: Footprint) -> float:
    """Counts the bytes that are gathered and reduced. A frozen weight that is not resharded is gathered only once."""
    memory, model, count = work.memory, work.model, work.shape.micro_batches
    layers = work.last(memory.reshard_weights_layers)
    blocks, tables = model.mean_size(layers), ends * bool(layers)
    replayed = sum(model.blocks[layer].mean_size.gathered for layer in work.replayed if layer in layers)
    each_time = 2 * blocks.gathered + tables.gathered + replayed  # A block is gathered again for its backward pass.
    gathered = whole.trained - blocks.trained - tables.trained + count * each_time
    layers = work.last(memory.reshard_gradients_layers)
    reduced = whole.trained + (count - 1) * (model.mean_size(layers).trained + ends.trained * bool(layers))
    return work.value_bytes * gathered + 4 * reduced


def tp_collectives(work: Work) -> int:
    """Counts the all-gathers and reduce-scatters of the linears and tables, for one micro-batch in the whole model."""
    learns = not work.adapted  # A frozen weight needs no tokens for its gradient, and a frozen embedding no gradient.
    return 3 + learns + sum(sum(_collectives(work, block, count, learns)) for block, count in work.count())


def _collectives(work: Work, block: BlockWork, count: LayerCounts, learns: bool) -> _Collectives:
    layer, again = block.layer, count.recomputed + work.replays(block)
    # A column-parallel linear has one collective in each pass, and one more for its weight's gradient.
    column, row = (2 + learns) * count.total + again, 2 * count.total + again
    has_mlp = bool(block.ffn_in.number) or not block.experts
    return _Collectives(
        mixer_in=_projecting(work, block, count, both_ways=2 + learns, skips=layer.mixer.ends_in_matmul),
        gate=column * bool(block.gate.number),
        mixer_out=row,
        ffn_in=column * has_mlp,
        ffn_out=(row - count.recomputed * layer.ends_in_matmul) * has_mlp,
    )


def _projecting(work: Work, block: BlockWork, count: LayerCounts, both_ways: int, skips: bool) -> int:
    """Counts the collectives of a step of the projections that takes so many forward and backward.

    A recomputed layer repeats it for the kernel's inputs, and unless it `skips` that, once more for the gradients.
    """
    recomputed = count.recomputed * (both_ways + 1 + (not skips)) + count.bare + work.replays(block)
    kept = both_ways * count.whole * _projections(block, work.overlapped(block).groups)
    return kept + recomputed * _projections(block, work.grouped(block).groups)


def _projections(block: BlockWork, groups: int) -> int:
    """Each group of heads is projected once, and there is one more pass if a norm spans the groups."""
    return groups + (block.qk_norm_spans_heads and groups > 1)


def _tp(work: Work) -> float:
    tp, channel = work.layout.tp, work.stream_bytes / work.spec.hidden_size
    stream = tp_collectives(work) * work.stream_bytes
    stream += 2 * 4 * work.tokens * work.documents.target_share  # The loss adds two numbers for each target.
    regrouped = 0
    for block, count in work.count():
        # The projections may read another width than the stream's, and more than once.
        mixer, projections = mixer_cost(work, block), _collectives(work, block, count, not work.adapted).mixer_in
        stream += projections * (mixer.projection_calls() * block.mixer_in.inputs * channel - work.stream_bytes)
        stream += _projecting(work, block, count, both_ways=2, skips=False) * mixer.gathered
        stream += _adapter_collectives(work, block, count) * channel * work.config.lora.rank
        stream += _norm_statistics(work, block, count) * 2 / tp  # An all-reduce sends two tp-ths for each peer.
        rows = (count.total + work.replays(block)) * block.fetched + count.total * block.returned
        regrouped += rows * work.value_bytes / tp
    summed = 2 * (1 - 1 / tp) * 4 * work.model.replicated / work.shards
    return work.shape.micro_batches * ((tp - 1) * stream + regrouped) + summed


def _adapter_collectives(work: Work, block: BlockWork, count: LayerCounts) -> int:
    """Counts the collectives of the narrow tensors between the two matrices of each adapter."""
    calls = zip(_collectives(work, block, count, learns=True), block.linears, strict=True)
    total = sum(each * linears.adapted for each, linears in calls)
    total += count.recomputed * block.layer.ends_in_matmul * block.ffn_out.adapted  # Its matmul is never skipped.
    if block.qk_norm_spans_heads and block.value_is_adapted:  # V has no gradient in the pass for the norms alone.
        total -= 2 * count.whole * (work.overlapped(block).groups > 1)
        total -= 2 * count.recomputed * (work.grouped(block).groups > 1)
    return total


def _norm_statistics(work: Work, block: BlockWork, count: LayerCounts) -> int:
    """Returns the bytes that are summed for QK norms that span the heads: two fp32 numbers a token, in each pass."""
    passes = 2 * count.whole + count.recomputed * 4 + count.bare + work.replays(block)
    return block.qk_norm_spans_heads * passes * 2 * 4 * work.tokens
