"""The bytes that a rank sends in a step. `docs/planning.md` gives the same formulas, and a test counts real ranks'."""

from ...models.mixers.softmax import SoftmaxAttention
from .block import BlockWork, Footprint, HeadCounts
from .experts import expert_works
from .model import LayerCounts
from .work import Work

FSDP_AXES = "fsdp", "expert_fsdp"  # They go with `Work.pools`.


def traffic(work: Work) -> dict[str, float]:
    """Returns the mean rank's bytes by axis. `fsdp` is dp × ring × sp, and `expert_fsdp` is that × tp ÷ ep."""
    layout, spec, kinds = work.layout, work.spec, work.count()
    tied_twice = spec.tied and layout.pp > 1
    table_gradient = 0 if work.adapted else 4 * spec.vocab_size * spec.hidden_size / layout.tp / work.shards
    # A pipeline's ranks share these totals out between them.
    totals = {
        "tp": _tp(work) if layout.tp > 1 else 0,
        "sp": sum(_sp(work, *kind) for kind in kinds) if layout.sp > 1 else 0,
        "ring": sum(_ring(work, *kind) for kind in kinds) if layout.ring > 1 else 0,
        "pp": 2 * (len(work.stages) - 1) * work.shape.micro_batches * work.stream_bytes
        + tied_twice * 2 * table_gradient,
        "replicas": 0,
    }
    for axis, pool in zip(FSDP_AXES, work.pools, strict=False):
        ends = pool.model.mean_table * (1 if spec.tied and not tied_twice else 2) + pool.model.final_norm
        whole = pool.model.mean_size(range(len(spec.layers))) + ends
        totals[axis] = (1 - 1 / pool.shards) * _fsdp(pool, whole, ends)
        totals["replicas"] += 2 * (1 - 1 / layout.replicas) * 4 * (whole.trained / pool.shards + whole.gaps)
    if experts := expert_works(work):
        totals["ep"] = work.shape.micro_batches * sum(n * each.sent_bytes(1 + again, 1) for each, n, again in experts)
    return {axis: total / layout.pp for axis, total in totals.items()}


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
    """Counts the all-gathers and reduce-scatters of the residual stream, for one micro-batch in the whole model."""
    learns = not work.adapted  # A frozen weight needs no tokens for its gradient, and a frozen embedding no gradient.
    return 3 + learns + sum(sum(_collectives(work, block, count, learns)) for block, count in work.count())


def _collectives(work: Work, block: BlockWork, count: LayerCounts, learns: bool) -> list[int]:
    """Counts the collectives of each of `block.linears`, over all layers of its kind."""
    column, row, again, layer = 2 + learns, 2, count.recomputed, block.layer
    replays = work.replays(block)
    mixer_in = column * count.whole * _projections(block, work.overlapped(block).groups)
    recomputed = again * (column + 1 + (not layer.mixer.ends_in_matmul)) + count.bare + replays
    mixer_in += recomputed * _projections(block, work.grouped(block).groups)
    ffn_out = row * count.total + again * (not layer.ends_in_matmul) + replays
    ffn = [column * count.total + again + replays, ffn_out] if block.ffn_in.number or not block.experts else [0, 0]
    return [mixer_in, row * count.total + again + replays, *ffn]


def _projections(block: BlockWork, groups: int) -> int:
    """Each group of heads is projected once, and there is one more pass if a norm spans the groups."""
    return groups + (block.qk_norm_spans_heads and groups > 1)


def _tp(work: Work) -> float:
    tp, narrow_stream = work.layout.tp, work.stream_bytes * work.config.lora.rank / work.spec.hidden_size
    stream = tp_collectives(work) * work.stream_bytes
    stream += 2 * 4 * work.tokens * work.documents.target_share  # The loss adds two numbers for each target.
    regrouped = 0
    for block, count in work.count():
        calls = _collectives(work, block, count, learns=True)
        calls[-1] += count.recomputed * block.layer.ends_in_matmul  # An adapter's matmul is never skipped.
        stream += narrow_stream * sum(
            each * linears.adapted for each, linears in zip(calls, block.linears, strict=True)
        )
        if block.qk_norm_spans_heads and block.value_is_adapted:  # V has no gradient in the pass for the norms alone.
            in_groups = count.whole * (work.overlapped(block).groups > 1) + count.recomputed * (
                work.grouped(block).groups > 1
            )
            stream -= 2 * narrow_stream * in_groups
        stream += _norm_statistics(work, block, count) * 2 / tp  # An all-reduce sends two tp-ths for each peer.
        rows = (count.total + work.replays(block)) * block.fetched + count.total * block.returned
        regrouped += rows * work.value_bytes / tp
    summed = 2 * (1 - 1 / tp) * 4 * work.model.replicated / work.shards
    return work.shape.micro_batches * ((tp - 1) * stream + regrouped) + summed


def _norm_statistics(work: Work, block: BlockWork, count: LayerCounts) -> int:
    """Returns the bytes that are summed for QK norms that span the heads: two fp32 numbers a token, in each pass."""
    passes = 2 * count.whole + count.recomputed * 4 + count.bare + work.replays(block)
    return block.qk_norm_spans_heads * passes * 2 * 4 * work.tokens


def _sp(work: Work, block: BlockWork, count: LayerCounts) -> float:
    heads, tp, sp = block.layer.mixer.heads, work.layout.tp, work.layout.sp
    whole, grouped = work.overlapped(block).groups, work.grouped(block).groups
    sent = _all_to_all(work, block, count, *(work.spreading.heads_sent(heads, tp, sp, n) for n in (whole, grouped)))
    # With several routes, a recomputed layer's log-sum-exp goes to the tokens in each forward pass, and comes back.
    trips = 2 * count.recomputed + count.bare + work.replays(block)
    lse = work.spreading.heads_sent(heads, tp, sp, grouped, on_several_routes=True).query
    return sent + trips * 4 * lse * work.tokens * work.shape.micro_batches


def _all_to_all(work: Work, block: BlockWork, count: LayerCounts, whole: HeadCounts, grouped: HeadCounts) -> float:
    """The last two are the heads that a token sends: in layers that keep their activations, and in the others."""
    heads = count.whole * 4 * (whole.query + whole.kv) + count.with_attention * (5 * grouped.query + 6 * grouped.kv)
    heads += count.bare * (7 * grouped.query + 8 * grouped.kv) + work.replays(block) * 2 * (grouped.query + grouped.kv)
    # A recomputed layer also sends one fp32 number for each token and head, in place of attention's output.
    heads += count.recomputed * grouped.query * 4 / (block.layer.mixer.head_dim * work.value_bytes)
    return heads * _head_bytes(work, block)


def _ring(work: Work, block: BlockWork, count: LayerCounts) -> float:
    mixer, by_mode = block.layer.mixer, (work.overlapped(block).exchanged, work.grouped(block).exchanged)
    if not isinstance(mixer, SoftmaxAttention):
        return (1 - 1 / work.layout.ring) * _all_to_all(work, block, count, *by_mode)
    keys, (whole, grouped) = work.spreading.ring_keys[mixer.window], (each.kv for each in by_mode)
    gradients = keys * (1 if work.config.parallel.ring_mode == "p2p" else 4 / work.value_bytes)  # Gathered, in fp32.
    heads = (count.whole * whole + count.with_attention * grouped) * (2 * keys + gradients)
    heads += grouped * (count.bare * (3 * keys + gradients) + work.replays(block) * keys)
    return (work.layout.ring - 1) * 2 * heads * _head_bytes(work, block)


def _head_bytes(work: Work, block: BlockWork) -> int:
    """Returns one head of a rank's tokens, over a step."""
    return work.shape.micro_batches * work.tokens * block.layer.mixer.head_dim * work.value_bytes
