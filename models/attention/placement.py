"""Which ranks hold and attend each document of a micro-batch. It needs no torch, so that the planner can use it.

Every rank gets the same number of tokens, and works out the same answer without talking. Documents are dealt out
longest first, each to the fewest ranks that have room for it and that it does not make much slower than the mean:
first among the ring's ranks, and then among the sp ranks of each.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ...parallel_state.layout import Layout, even_parts, ring_share
from .heads import Heads
from .masks import RingPlan

# A document may take a rank's arithmetic this far above the mean before it is spread wider. A ring takes half of that.
IMBALANCE = 1 / 25
NEARLY_ALL = 255 / 256  # A document with this share of the stream is not moved for the rest's sake.
LEAST_NARROW = 1 / 16  # Fewer of the tokens than this do not repay the copies that a second route takes.
ATTEMPTS = 8  # After so many deals that overload a rank, the documents are all spread over sp.


class Costs(NamedTuple):
    """The arithmetic of the whole model, in any one unit."""

    token: float  # It is the token-wise work of one token.
    attention: Callable[[int], float]  # It maps a document's length to its attention.


class Spread(NamedTuple):
    """Tokens that some sp ranks attend together, each with a share of the heads. One rank alone exchanges nothing."""

    ranks: range
    spans: list[range]  # They are places in the stream: whole documents, or chunks if `over_ring`.
    counts: list[int]  # Of the spans laid end to end, each rank holds the next so many tokens.
    over_ring: bool = False

    def places(self, rank: int) -> np.ndarray:
        lengths = np.array([len(span) for span in self.spans], np.int64)
        ends, i = np.cumsum(lengths), self.ranks.index(rank)
        own = sum(self.counts[:i]) + np.arange(self.counts[i])
        shifts = np.array([span.stop for span in self.spans], np.int64) - ends
        return own + shifts[np.searchsorted(ends, own, side="right")]


class Route(NamedTuple):
    """One rank's part in a `Spread`, for one window."""

    rows: slice  # These of its tokens take the route.
    ranks: range
    counts: list[int]
    plan: RingPlan
    # Softmax attention gives it the heads that this rank has attended with, and their log-sum-exp as [heads, tokens].
    see_lse: Callable[[range, Any], None] | None = None
    # After a prompt, linear attention gives it the heads whose last token this rank has mixed, and their state.
    keep_state: Callable[[Heads, list[Any]], None] | None = None

    @property
    def stays(self) -> bool:
        """Tells whether the tokens are attended without an all-to-all."""
        return len(self.ranks) == 1


class Outcome(NamedTuple):
    """What a placement costs. The bytes are shares of what one long document sends, or 0 without that axis."""

    all_to_all: float
    ring: float
    imbalance: float  # It is the slowest rank's arithmetic over the mean.


@dataclass(frozen=True)
class Placement:
    """Each ring rank's spreads, from the narrowest to the widest. Those of one width cover its sp ranks."""

    cu_seqlens: Sequence[int]
    spreads: list[list[Spread]]

    @classmethod
    def in_order(cls, cu_seqlens: Sequence[int], layout: Layout) -> "Placement":
        """Every token goes through the whole all-to-all and the whole ring, wherever the documents end."""
        length, ring, sp = cu_seqlens[-1], layout.ring, layout.sp
        shares = [ring_share(length, ring, rank) for rank in range(ring)] if ring > 1 else [_documents(cu_seqlens)]
        return cls(cu_seqlens, [[Spread(range(sp), spans, [length // ring // sp] * sp, ring > 1)] for spans in shares])

    @classmethod
    def by_document(cls, cu_seqlens: Sequence[int], layout: Layout, costs: Costs) -> "Placement":
        if layout.size("ring", "sp") == 1 or np.diff(cu_seqlens).max() >= NEARLY_ALL * cu_seqlens[-1]:
            return cls.in_order(cu_seqlens, layout)
        documents = sorted(_documents(cu_seqlens), key=len, reverse=True)
        works = {document: float(costs.attention(len(document))) for document in documents}
        shares = _deal_to_ring(works, layout.ring, costs)
        uses_ring = any(share.chunks for share in shares)
        return cls(cu_seqlens, [_deal_to_sp(share, works, layout, costs, uses_ring) for share in shares])

    def of(self, ring_rank: int, sp_rank: int) -> list[Spread]:
        """Returns a rank's spreads, in the order of its tokens. All ranks of an sp group get equally many."""
        return [spread for spread in self.spreads[ring_rank] if sp_rank in spread.ranks]

    def places(self, ring_rank: int, sp_rank: int) -> np.ndarray:
        """Returns where each of a rank's tokens lies in the stream."""
        return np.concatenate([spread.places(sp_rank) for spread in self.of(ring_rank, sp_rank)])

    def routes(self, ring_rank: int, sp_rank: int, window: int | None) -> list[Route]:
        routes, start = [], 0
        for spread in self.of(ring_rank, sp_rank):
            rows = slice(start, start := start + spread.counts[spread.ranks.index(sp_rank)])
            routes.append(Route(rows, spread.ranks, spread.counts, self._plan(spread, window, ring_rank)))
        return routes

    def _plan(self, spread: Spread, window: int | None, ring_rank: int) -> RingPlan:
        if not spread.over_ring:
            return RingPlan([0, *accumulate(map(len, spread.spans))], window, 1, 0)
        shares = [spreads[-1].spans for spreads in self.spreads]
        return RingPlan(self.cu_seqlens, window, len(shares), ring_rank, shares)

    def imbalance(self, costs: Costs) -> float:
        """Returns the slowest rank's arithmetic over the mean, if the ranks divide the heads."""
        work = np.zeros((len(self.spreads), self.spreads[0][-1].ranks.stop))
        for ring_rank, spreads in enumerate(self.spreads):
            for ranks, spans, *_ in spreads:
                work[ring_rank, ranks] += sum(self._attention(span, costs) for span in spans) / len(ranks)
        work += costs.token * self.cu_seqlens[-1] / work.size
        return float(work.max() / work.mean())

    def outcome(self, costs: Costs, heads: Heads) -> Outcome:
        """`heads` are one tp rank's. The ring's keys go point to point, with no window."""
        layout = Layout(ring=len(self.spreads), sp=self.spreads[0][-1].ranks.stop)
        long = Placement.in_order([0, self.cu_seqlens[-1]], layout)
        return Outcome(
            self._exchanged(heads) / max(1, long._exchanged(heads)),
            self._ring_keys() / max(1, long._ring_keys()),
            self.imbalance(costs),
        )

    def _exchanged(self, heads: Heads) -> int:
        """Counts the heads of Q and K that leave their ranks in the all-to-all, over all tokens and ranks."""
        total = 0
        for spread in (spread for spreads in self.spreads for spread in spreads):
            sizes = [len(share.query) + len(share.kv) for share in heads.over_ranks(len(spread.ranks))]
            total += sum(spread.counts) * sum(sizes) - int(np.dot(spread.counts, sizes))
        return total

    def _ring_keys(self) -> int:
        """Counts the tokens whose keys reach another ring rank in one pass, once for each that they reach."""
        total = 0
        for rank, spreads in enumerate(self.spreads):
            if spreads[-1].over_ring:
                wanted = self._plan(spreads[-1], None, rank).wanted
                total += sum(len(keys) for source, keys in enumerate(wanted) if source != rank)
        return total

    def _attention(self, span: range, costs: Costs) -> float:
        """Returns the attention of the queries in a span, which may cross documents."""
        first, last = bisect_right(self.cu_seqlens, span.start) - 1, bisect_left(self.cu_seqlens, span.stop)
        return sum(
            costs.attention(min(stop, span.stop) - start) - costs.attention(max(span.start - start, 0))
            for start, stop in pairwise(self.cu_seqlens[first : last + 1])
        )


def _documents(cu_seqlens: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(cu_seqlens)]


class _Budget:
    """The tokens and the attention that each of some ranks may have."""

    def __init__(self, tokens: int, attention: float, ranks: int, costs: Costs, imbalance: float) -> None:
        self.tokens, mean = tokens // ranks, attention / ranks
        self.allowance = imbalance * (mean + costs.token * self.tokens)
        self.limit = mean + self.allowance

    def attention_beside(self, document: range, work: float) -> float:
        """Every rank must be filled with something, so there is no limit for a document too short to matter."""
        return np.inf if work / len(document) * self.tokens <= self.allowance else self.limit


@dataclass
class _RingShare:
    whole: list[range]  # These documents need no ring.
    chunks: list[range]
    chunks_work: float = 0


def _deal_to_ring(works: dict[range, float], size: int, costs: Costs) -> list[_RingShare]:
    if size == 1:
        return [_RingShare(list(works), [])]
    budget = _Budget(sum(map(len, works)), sum(works.values()), size, costs, IMBALANCE / 2)
    shares = [_RingShare([], []) for _ in range(size)]
    room, load = np.full(size, budget.tokens), np.zeros(size)
    for document, work in works.items():
        counts = _ring_counts(document, work, room, load, budget)
        ranks = np.flatnonzero(counts).tolist()
        room -= counts
        load += work * counts / len(document)
        if len(ranks) == 1:
            shares[ranks[0]].whole.append(document)
            continue
        for rank, chunks in zip(ranks, _zigzag(document, counts[ranks].tolist()), strict=True):
            shares[rank].chunks[:0] = chunks  # A reader gets one run of keys, so the longest chunks go last.
            shares[rank].chunks_work += work * int(counts[rank]) / len(document)
    return shares


def _ring_counts(document: range, work: float, room: np.ndarray, load: np.ndarray, budget: _Budget) -> np.ndarray:
    """Returns each ring rank's tokens of a document. In a zigzag, a rank's share of the work is that of the tokens."""
    length, limit, counts, width = len(document), budget.attention_beside(document, work), np.zeros_like(room), 1
    # Tokens get cheaper as the deal goes on, so the rank that lacks the most work for each free place goes first.
    by_need = np.argsort((load - budget.limit) / np.maximum(room, 1), kind="stable")
    while width < min(len(room), length + 1):
        fits = (room * width >= length) & (load + work / width <= limit)
        if len(ranks := by_need[fits[by_need]][:width]) == width:
            counts[ranks] = [len(part) for part in even_parts(range(length), width)]
            return counts
        width += max(1, width // 2)
    # The fewest ranks that have the room take a document that costs little, and all take any other.
    ranks = np.argsort(-room, kind="stable")
    if limit == np.inf:
        ranks = ranks[: np.searchsorted(np.cumsum(room[ranks]), length) + 1]
    counts[ranks] = _in_proportion(length, room[ranks])
    return counts


def _zigzag(document: range, counts: list[int]) -> list[list[range]]:
    """Each rank takes half of its tokens from either end of what is left."""
    shares = []
    for count in counts[:-1]:
        early, late = count // 2, len(document) - (count - count // 2)
        shares.append([chunk for chunk in (document[:early], document[late:]) if chunk])
        document = document[early:late]
    return [*shares, [document]]


def _deal_to_sp(
    share: _RingShare, works: dict[range, float], layout: Layout, costs: Costs, uses_ring: bool
) -> list[Spread]:
    """The narrow spreads' tokens are handed out first, and the wider ones fill what room is left."""
    tokens, size = sum(map(len, [*share.whole, *share.chunks])), layout.sp
    attention = share.chunks_work + sum(works[document] for document in share.whole)
    budget = _Budget(tokens, attention, size, costs, IMBALANCE / 2 if layout.ring > 1 else IMBALANCE)
    dealt, room, spreads = _sp_ranks(share, works, size, budget), np.full(size, budget.tokens), []

    def add(ranks: range, spans: list[range], over_ring: bool = False) -> None:
        counts = _in_proportion(sum(map(len, spans)), room[ranks])
        room[ranks] -= counts
        spreads.append(Spread(ranks, spans, counts.tolist(), over_ring))

    for width in sorted({len(ranks) for ranks in dealt}):
        for ranks in even_parts(range(size), size // width):
            add(ranks, dealt.get(ranks, []))
    if uses_ring:
        add(range(size), share.chunks, over_ring=True)
    return spreads


def _sp_ranks(share: _RingShare, works: dict[range, float], size: int, budget: _Budget) -> dict[range, list[range]]:
    """Returns the whole documents that each block of sp ranks attends.

    What finds no room in a narrower block goes to all the ranks, even the full ones. If that overloads one, the deal
    starts again with those documents in place.
    """
    everyone, widest = range(size), set[range]()
    for _ in range(ATTEMPTS if size > 1 else 0):
        ranks, dealt = _SpRanks(size, budget), dict[range, list[range]]()
        ranks.add(everyone, sum(map(len, share.chunks)), share.chunks_work)
        for document in sorted(share.whole, key=lambda document: document not in widest):
            block = everyone if document in widest else ranks.narrowest(document, works[document])
            ranks.add(block, len(document), works[document])
            dealt.setdefault(block, []).append(document)
        leftovers = set(dealt.get(everyone, [])) - widest
        narrow = sum(len(document) for block, own in dealt.items() if block != everyone for document in own)
        if narrow < LEAST_NARROW * size * budget.tokens:
            break
        if not (leftovers and ranks.is_overloaded()):
            return dealt
        widest |= leftovers
    return {everyone: share.whole} if share.whole else {}


class _SpRanks:
    """What the ranks of an sp group have been dealt so far. A block is an aligned run of them."""

    def __init__(self, size: int, budget: _Budget) -> None:
        self._size, self._budget, self._widths = size, budget, _widths(size)
        # For each width and rank, the tokens that the rank's block of that width can still hold.
        self._room = np.outer(self._widths, np.full(size, budget.tokens))
        self._attended = np.zeros(size)  # A rank that has 1 / width of a token's heads attends that much of it.
        self._work = np.zeros(size)

    def add(self, block: range, tokens: int, work: float) -> None:
        self._attended[block.start : block.stop] += tokens / len(block)
        self._work[block.start : block.stop] += work / len(block)
        for room, width in zip(self._room, self._widths, strict=True):
            if width >= len(block):
                first = block.start // width * width
                room[first : first + width] -= tokens

    def narrowest(self, document: range, work: float) -> range:
        """Returns the idlest block that can take a document, among the narrowest that can."""
        tokens, limit = len(document), self._budget.attention_beside(document, work)
        for level, width in enumerate(self._widths[:-1]):
            fits = (self._room[level:].min(0) >= tokens) & (self._work + work / width <= limit)
            fits &= self._attended + tokens / width <= self._most_attended(tokens if width == 1 else 0)
            busiest = np.where(fits, self._work, np.inf).reshape(-1, width).max(1)
            if busiest[block := int(busiest.argmin())] < np.inf:
                return range(block * width, (block + 1) * width)
        return range(self._size)

    def is_overloaded(self) -> bool:
        too_slow = self._work.max() > self._budget.limit + self._budget.allowance / 5
        return bool(too_slow or (self._attended > self._most_attended(0) + 1e-6).any())

    def _most_attended(self, more_local: int) -> np.ndarray:
        """Returns the most that takes no more memory than the plain exchange.

        A local token keeps one copy of its output, not two, and so leaves room. The kernel takes one route at a time,
        so its buffers leave room too, unless nearly all of a rank's tokens are local.
        """
        tokens = self._budget.tokens
        local = tokens - self._room[0] + more_local
        return tokens + np.minimum(local / 4, 2 * (tokens - local) + tokens / 32)


def _widths(size: int) -> list[int]:
    """Each width divides the next, so that blocks of ranks nest: 1, 2, 4 and 12 for 12 ranks."""
    widths = [1]
    for width in range(2, size + 1):
        if size % width == 0 and width % widths[-1] == 0:
            widths.append(width)
    return widths


def _in_proportion(tokens: int, room: np.ndarray) -> np.ndarray:
    """Shares out tokens that fit in the room, giving no rank more than it has."""
    return np.diff(np.cumsum(room) * tokens // max(1, room.sum()), prepend=0)
