"""How documents fall on the ranks: what sp and the ring have to send, and how much longer the slowest rank takes."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np

from ...models.adapters import Adapters
from ...models.attention.heads import Heads
from ...models.attention.placement import Costs, Placement
from ...models.delta.runs import runs_of
from ...models.mixers.gated_delta import gated_deltas
from ...models.mixers.softmax import attentions
from ...models.spec import ModelSpec
from ...parallel_state.errors import Refusal
from ...parallel_state.layout import Layout
from ..config.schema import Config
from .block import HeadCounts
from .documents import Documents
from .fit import BatchShape
from .flops import document_flops, token_flops

PADDING_TOKENS = 1024  # Padding is cut into documents no longer than this, so that its attention costs little.
WORTH_BALANCING = 1 / 5  # Balancing pays if attention is this share of the arithmetic of one long document.
PLACED_DOCUMENTS = 2048  # Micro-batches are placed until they have had about this many.
RING_READERS = 8  # So many ranks stand for a larger ring.
DEALT_SAMPLES = 4096

Shares = dict[int, np.ndarray]  # For each width of all-to-all, it has the share of all tokens that its i-th ranks hold.


@dataclass(frozen=True, eq=False)
class Spreading:
    """It describes a mean micro-batch."""

    held: Shares
    held_on_several_routes: Shares = field(default_factory=dict)  # A rank's other tokens take another route.
    ring_keys: dict[int | None, float] = field(default_factory=dict)  # By window, another rank gets this share of keys.
    imbalance: float = 1  # It is the slowest rank's arithmetic over the mean.
    ring_slots: float = 0  # Each ring rank has room for so many states that linear attention hands over.

    @lru_cache(maxsize=4096)  # noqa: B019 (these objects are cached themselves)
    def heads_sent(self, whole: Heads, tp: int, sp: int, groups: int, on_several_routes: bool = False) -> HeadCounts:
        """Counts the heads that leave a mean tp rank for a mean token. A KV head goes to every rank that reads it."""
        sent = np.zeros(2)
        for width, shares in (self.held_on_several_routes if on_several_routes else self.held).items():
            for group in (group for heads in whole.over_ranks(tp) for group in heads.in_groups(groups, sp)):
                read = np.array([(len(part.query), len(part.kv)) for part in group.over_ranks(width)])
                sent += shares @ (read.sum(0) - read)
        return HeadCounts(*(sent / tp).tolist())


def placement_costs(config: Config) -> Costs | None:
    """Returns what a placement by document weighs, or None if the tokens stay in their order."""
    spec, asked = config.model.spec, config.parallel.by_document
    others = sorted({type(layer.mixer).__name__ for layer in spec.kinds if not layer.mixer.has_kernels})
    if others and asked is True:
        raise Refusal(
            f"parallel.by_document=true needs one of Ithaca's own mixers in every layer, but this model has "
            f"{', '.join(others)}, which takes the whole micro-batch in order. Set it to auto or false."
        )
    return None if others or not asked else _costs(spec, config.lora.adapters)


def _costs(spec: ModelSpec, adapters: Adapters | None) -> Costs:
    return Costs(token_flops(spec, adapters), lambda length: spec.mixing_flops([length]))


def balances(config: Config) -> bool:
    """Tells whether a step's samples are dealt to the data-parallel ranks by their cost."""
    data = config.data
    worth_it = config.model.spec.mixing_flops([data.seq_len]) >= WORTH_BALANCING * document_flops(config, data.seq_len)
    return data.document_mask and worth_it if data.balance == "auto" else data.balance


def spreading(config: Config, layout: Layout, shape: BatchShape, documents: Documents, at_best: bool) -> Spreading:
    """With `at_best`, what would take time to work out is replaced by a bound: no traffic, and even work."""
    spec, ring_mode = config.model.spec, config.parallel.ring_mode
    is_one_document = documents.are_whole(shape.tokens)
    if layout.size("ring", "sp") == 1:
        return _of_one_document(1, 1, ring_mode)
    if is_one_document and not (layout.ring > 1 and any(each.window for each in attentions(spec))):
        return _of_one_document(layout.sp, layout.ring, ring_mode)
    if at_best:
        return Spreading({}, ring_keys={each.window: 0 for each in attentions(spec)})
    streams = _streams(documents, shape.rows, config.data.seq_len, shape.tokens, PLACED_DOCUMENTS // layout.ring**0.5)
    by_document, sequence_axes = bool(placement_costs(config)), Layout(ring=layout.ring, sp=layout.sp)
    return _placed(streams, sequence_axes, spec, config.lora.adapters, by_document, ring_mode)


@cache
def _of_one_document(sp: int, ring: int, ring_mode: str) -> Spreading:
    """Point to point, half of a rank's readers want only the first half of its keys.

    The ring's first and last ranks hand over one state each, and any between them two.
    """
    keys = defaultdict[int | None, float](lambda: 0.75 if ring_mode == "p2p" else 1)
    return Spreading({sp: np.full(sp, 1 / sp)}, ring_keys=keys, ring_slots=min(ring - 1, 2))


@lru_cache(maxsize=1024)
def _streams(documents: Documents, rows: int, seq_len: int, tokens: int, most: float) -> tuple[tuple[int, ...], ...]:
    """Returns the `cu_seqlens` of some micro-batches, laid out as the batcher does."""
    samples, piece = documents.samples, min(PADDING_TOKENS, seq_len)
    count = np.clip(most * len(samples) // (rows * len(documents.lengths)), 1, max(1, len(samples) // rows))
    streams = []
    for first in range(0, int(count) * rows, rows):
        cu_seqlens = [0]
        for row in range(rows):
            cu_seqlens[-1:] = accumulate(samples[(first + row) % len(samples)].tolist(), initial=row * seq_len)
            end = tokens if row == rows - 1 else (row + 1) * seq_len
            cu_seqlens[-1:] = [*range(cu_seqlens[-1], end, piece), end]
        streams.append(tuple(cu_seqlens))
    return tuple(streams)


@lru_cache(maxsize=1024)
def _placed(
    streams: tuple[tuple[int, ...], ...],
    layout: Layout,
    spec: ModelSpec,
    adapters: Adapters | None,
    by_document: bool,
    ring_mode: str,
) -> Spreading:
    costs, tokens = _costs(spec, adapters), streams[0][-1]
    placed = [
        Placement.by_document(x, layout, costs) if by_document else Placement.in_order(x, layout) for x in streams
    ]
    held: Shares = {}
    on_several_routes: Shares = {}
    for placement in placed:
        for ring_rank, spreads in enumerate(placement.spreads):
            for spread in spreads:
                width, shares = len(spread.ranks), np.array(spread.counts) / tokens / len(placed)
                for total in [held, on_several_routes][: len(placement.of(ring_rank, 0))]:
                    total[width] = total.get(width, 0) + shares
    windows = {each.window for each in attentions(spec)} if layout.ring > 1 else ()
    ring_keys = {window: float(np.mean([_ring_keys(each, window, ring_mode) for each in placed])) for window in windows}
    work = [costs.token * tokens + spec.mixing_flops(np.diff(each).tolist()) for each in streams]
    imbalance = np.average([each.imbalance(costs) for each in placed], weights=np.array(work, float))
    slots = np.mean([_ring_slots(each) for each in placed]) if gated_deltas(spec) else 0
    return Spreading(held, on_several_routes, ring_keys, float(imbalance), float(slots))


def _ring_slots(placement: Placement) -> int:
    widest = [spreads[-1] for spreads in placement.spreads]
    return runs_of(placement.cu_seqlens, [each.spans for each in widest], 0).slots if widest[0].over_ring else 0


def _ring_keys(placement: Placement, window: int | None, ring_mode: str) -> float:
    """Returns the share of the other ranks' keys that a ring rank receives."""
    ring, received = len(placement.spreads), []
    for reader in np.linspace(0, ring - 1, min(ring, RING_READERS)).round().astype(int).tolist():
        plan = placement.routes(reader, 0, window)[-1].plan
        others = [keys for source, keys in enumerate(plan.wanted) if source != reader and plan.ring_size > 1]
        received.append(sum(map(len, others)) if ring_mode == "p2p" else len(others) * plan.longest_share)
    return float(np.mean(received)) / (placement.cu_seqlens[-1] * (1 - 1 / ring))


@lru_cache(maxsize=1024)
def slowest_data_rank(
    documents: Documents, spec: ModelSpec, ranks: int, shape: BatchShape, balanced: bool, meet: bool
) -> float:
    """Returns the slowest data-parallel rank's attention over the mean. The ranks may `meet` in every micro-batch."""
    costs, in_a_step = documents.mixing_flops(spec), ranks * shape.micro_batches * shape.rows
    if ranks == 1 or not np.ptp(costs):
        return 1
    steps = np.random.default_rng(0).choice(costs, (max(1, DEALT_SAMPLES // in_a_step), in_a_step))
    dealt = (-np.sort(-steps) if balanced else steps).reshape(len(steps), -1, ranks)
    if balanced:  # Dealing back and forth comes close to the batcher's rule.
        dealt[:, 1::2] = dealt[:, 1::2, ::-1].copy()
    between_meetings = dealt.reshape(len(steps), shape.micro_batches if meet else 1, -1, ranks).sum(2)
    return float(between_meetings.max(2).sum() / between_meetings.mean(2).sum())
