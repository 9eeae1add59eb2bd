"""The bytes that a rank sends in a step. `docs/planning.md` gives the same formulas, and a test counts real ranks'."""

import math
from functools import lru_cache

from ...models.attention.heads import Heads, features
from ...models.memory import MemoryOptions
from ...parallel_state.layout import Layout, chunks, overlap
from ..config.schema import Config
from .work import Part, Shapes, Units, Work, split_dim, units_of


def bytes_sent(config: Config, layout: Layout, memory: MemoryOptions, value_bytes: int) -> dict[str, float]:
    """By axis, as the mean over ranks, for full causal attention. `fsdp` is dp × ring × sp."""
    return traffic(Work(config, layout, memory, value_bytes))


def traffic(work: Work) -> dict[str, float]:
    layout, model = work.layout, work.config.model
    units, trained = (_mean_units(shapes, layout.tp, work.shards) for shapes in work.shapes)
    tied_twice = model.tie_word_embeddings and layout.pp > 1
    whole = Part(model.num_hidden_layers, 1 if model.tie_word_embeddings and not tied_twice else 2, 1)
    table = 0 if work.adapted else model.vocab_size * model.hidden_size
    # A pipeline's ranks share these totals out between them.
    totals = {
        "tp": _tp(work) if layout.tp > 1 else 0,
        "sp": _sp(work),
        "ring": _ring(work),
        "pp": 2 * (len(work.stages) - 1) * work.shape.micro_batches * work.stream_bytes
        + tied_twice * 2 * 4 * table / layout.tp / work.shards,
        "fsdp": _fsdp(work, units, work.value_bytes * units.of(whole) + 4 * trained.of(whole)),
        "replicas": 2 * (1 - 1 / layout.replicas) * 4 * trained.of(whole) / work.shards,
    }
    return {axis: total / layout.pp for axis, total in totals.items()}


def tp_collectives(work: Work) -> int:
    """All-gathers and reduce-scatters of the residual stream, for one micro-batch in the whole model."""
    learns = not work.adapted  # a frozen weight needs no tokens for its gradient, and a frozen embedding no gradient
    calls = _collectives(work, learns)
    return calls["q_proj"] + calls["o_proj"] + calls["up_proj"] + calls["down_proj"] + 3 + learns


def _collectives(work: Work, learns: bool) -> dict[str, int]:
    """Those of one linear, or of several that are joined, over all layers."""
    model, again = work.config.model, work.memory.recompute_layers
    kinds, groups = work.kinds(range(model.num_hidden_layers)), work.heads(True).groups
    row, column = 2 * model.num_hidden_layers, 2 + learns
    qkv = column * kinds.whole * work.overlapped.groups + groups * (again * (column + 1 + model.qk_norm) + kinds.bare)
    calls = dict.fromkeys(("q_proj", "k_proj", "v_proj"), qkv) | {"o_proj": row + again, "down_proj": row}
    return calls | dict.fromkeys(("gate_proj", "up_proj"), column * model.num_hidden_layers + again)


def _tp(work: Work) -> float:
    model, tp, rank = work.config.model, work.layout.tp, work.config.lora.rank
    stream = tp_collectives(work) * work.stream_bytes + 2 * 4 * work.tokens  # and two numbers a token for the loss
    calls = _collectives(work, learns=True)
    calls["down_proj"] += work.memory.recompute_layers  # an adapter's second matrix needs the first one's output
    stream += sum(calls[name] for name in work.adapted) * work.stream_bytes * rank / model.hidden_size
    query, kv = _rows_moved(model.num_attention_heads, model.kv_heads, model.head_size, tp)
    rows = {"q_proj": query, "k_proj": kv, "v_proj": kv, "o_proj": query}
    moved = sum(rows.values()) * model.hidden_size * (not work.packs) + (query + 2 * kv) * model.qkv_bias
    moved += 2 * rank * sum(rows.get(name, 0) for name in work.adapted) if rank else moved  # gradients go back
    regrouped = model.num_hidden_layers * moved * work.value_bytes / tp
    in_block, outside = _replicated(work.shapes.trained)
    summed = 2 * (1 - 1 / tp) * 4 * (model.num_hidden_layers * in_block + outside) / work.shards
    return work.shape.micro_batches * ((tp - 1) * stream + regrouped) + summed


def _sp(work: Work) -> float:
    kinds = work.kinds(range(work.config.model.num_hidden_layers))
    whole, grouped = work.overlapped.exchanged, work.heads(True).exchanged
    heads = kinds.whole * 4 * (whole.query + whole.kv) + kinds.with_attention * (5 * grouped.query + 6 * grouped.kv)
    heads += kinds.bare * (7 * grouped.query + 8 * grouped.kv)
    # A recomputed layer also sends one fp32 number for each token and head, in place of attention's output.
    heads += work.memory.recompute_layers * grouped.query * 4 / (work.config.model.head_size * work.value_bytes)
    return (1 - 1 / work.layout.sp) * heads * _head_bytes(work)


def _ring(work: Work) -> float:
    kinds = work.kinds(range(work.config.model.num_hidden_layers))
    # Point to point, half of the readers want only the first half of a rank's keys. Gathered, gradients go in fp32.
    keys, gradients = (0.75, 0.75) if work.config.parallel.ring_mode == "p2p" else (1, 4 / work.value_bytes)
    whole, grouped = work.overlapped.exchanged.kv, work.heads(True).exchanged.kv
    heads = (kinds.whole * whole + kinds.with_attention * grouped) * (2 * keys + gradients)
    heads += kinds.bare * grouped * (3 * keys + gradients)
    return (work.layout.ring - 1) * 2 * heads * _head_bytes(work)


def _fsdp(work: Work, units: Units, sent: float) -> float:
    """`sent` is one gather and one reduction of the whole model."""
    model = work.config.model
    if work.memory.reshard:
        again = model.num_hidden_layers * units.block
        sent = work.shape.micro_batches * (sent + work.value_bytes * again)
    return (1 - 1 / work.shards) * sent


def _head_bytes(work: Work) -> int:
    """One head of a rank's tokens, over a step."""
    return work.shape.micro_batches * work.tokens * work.config.model.head_size * work.value_bytes


@lru_cache(maxsize=4096)
def _mean_units(shapes: Shapes, tp: int, shards: int) -> Units:
    by_rank = [units_of(shapes, tp, rank, shards) for rank in range(tp)]
    return Units(*(sum(sizes) / tp for sizes in zip(*by_rank, strict=True)))


@lru_cache(maxsize=16)
def _replicated(shapes: Shapes) -> tuple[int, int]:
    """Parameters that every tp rank holds whole: in a block, and outside the blocks."""
    sizes = {name: math.prod(shape) for name, shape in shapes if split_dim(name, shape) is None}
    outside = sizes.pop("model.norm.weight", 0)
    return sum(sizes.values()), outside


@lru_cache(maxsize=256)
def _rows_moved(query: int, kv: int, size: int, tp: int) -> tuple[int, int]:
    """Rows of Q's and of K's weight that tp ranks compute with but do not store, over all of them."""
    shares = Heads(range(query), query // kv).over_ranks(tp)

    def moved(used: list[range], heads: int) -> int:
        pairs = zip((features(span, size) for span in used), chunks(range(heads * size), tp), strict=True)
        return sum(len(wanted) - len(overlap(wanted, stored)) for wanted, stored in pairs)

    return moved([share.query for share in shares], query), moved([share.kv for share in shares], kv)
