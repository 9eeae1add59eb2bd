"""Rank arithmetic as a pure value: no torch and no process group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

from .errors import Refusal

AXES = ("pp", "replicas", "dp", "ring", "sp", "tp")  # Neighbouring ranks share the last axes, the busiest.
SHARD_AXES = ("dp", "ring", "sp")  # FSDP shards the weights over these.
TOKEN_AXES = (*SHARD_AXES, "tp")  # Between linears, each of these ranks has tokens of its own. Experts borrow them.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The size of each parallel axis."""

    pp: int = 1
    replicas: int = 1
    dp: int = 1
    ring: int = 1
    sp: int = 1
    tp: int = 1
    ep: int = 1  # It adds no ranks: this many neighbours along TOKEN_AXES share out the experts.

    @classmethod
    def for_world(cls, world_size: int, ep: int = 1, **sizes: int) -> "Layout":
        """Returns the layout with the given axes, in which dp is what remains of the world."""
        fixed = math.prod(sizes.values())
        if world_size % fixed:
            factors = " × ".join(f"parallel.{axis}={size}" for axis, size in sizes.items() if size > 1)
            raise Refusal(
                f"{factors} needs a multiple of {fixed} ranks, but the job has {world_size}. "
                f"Give it {fixed} ranks or a multiple (--nproc {fixed}; for `plan`, --ranks), or lower those sizes."
            )
        layout = cls(dp=world_size // fixed, ep=ep, **sizes)
        if (ranks := layout.size(*TOKEN_AXES)) % ep:
            raise Refusal(
                f"parallel.ep={ep} must divide dp × ring × sp × tp, which is {ranks} in a job of {world_size} ranks. "
                f"Lower it to {max(size for size in range(1, min(ep, ranks) + 1) if ranks % size == 0)}, or give the "
                f"job a multiple of {math.lcm(fixed, ep * layout.size('pp', 'replicas'))} ranks."
            )
        return layout

    @property
    def world_size(self) -> int:
        return self.size(*AXES)

    @property
    def expert_shards(self) -> int:
        """FSDP shards an ep rank's experts over this many ranks."""
        return self.size(*TOKEN_AXES) // self.ep

    def size(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, rank: int, *axes: str) -> int:
        """Returns the place of a global rank in its group along `axes`."""
        index = 0
        for axis in sorted(axes, key=AXES.index):
            index = index * self.size(axis) + rank // self.stride(axis) % self.size(axis)
        return index

    def groups(self, *axes: str) -> list[list[int]]:
        """Returns the sets of global ranks that differ only along `axes`."""
        members = self._offsets([axis for axis in AXES if axis in axes])
        firsts = self._offsets([axis for axis in AXES if axis not in axes])
        return [[first + member for member in members] for first in firsts]

    def ep_groups(self) -> list[list[int]]:
        return [list(range(first, first + self.ep)) for first in range(0, self.world_size, self.ep)]

    def expert_shard_groups(self) -> list[list[int]]:
        """Returns the sets of global ranks that hold shards of the same experts."""
        return [ranks[ep_rank :: self.ep] for ranks in self.groups(*TOKEN_AXES) for ep_rank in range(self.ep)]

    def stride(self, axis: str) -> int:
        """Returns how far apart the global ranks of neighbours along an axis are."""
        return self.size(*AXES[AXES.index(axis) + 1 :])

    def _offsets(self, axes: list[str]) -> list[int]:
        steps = [range(0, self.size(axis) * self.stride(axis), self.stride(axis)) for axis in axes]
        return [sum(offsets) for offsets in product(*steps)]

    def __str__(self) -> str:
        axes = " × ".join(f"{axis}{self.size(axis)}" for axis in reversed(AXES) if self.size(axis) > 1)
        return (axes or "one rank") + f" with ep{self.ep}" * (self.ep > 1)


def padded_length(tokens: int, layout: Layout) -> int:
    """Returns the shortest stream that holds this many tokens and that the ranks can share evenly."""
    unit = layout.size("ring", "sp", "tp") * (2 if layout.ring > 1 else 1)
    return -(-tokens // unit) * unit


def chunks(whole: range, parts: int) -> list[range]:
    """Splits as `torch.chunk` does: equal parts first, then a short one, then empty ones."""
    return [nth_chunk(whole, parts, part) for part in range(parts)]


def nth_chunk(whole: range, parts: int, part: int) -> range:
    """Returns one of `chunks` without making the others, of which there may be one for each rank of a cluster."""
    size = -(-len(whole) // parts)
    return whole[part * size : (part + 1) * size]


def even_parts(whole: range, parts: int) -> list[range]:
    """Splits into parts whose lengths differ by at most one."""
    cuts = [-(-part * len(whole) // parts) for part in range(parts + 1)]
    return [whole[start:stop] for start, stop in pairwise(cuts)]


def shard_box(box: Sequence[range], shards: int, shard: int) -> list[range]:
    """Returns a rank's part of a box under FSDP. The parts lie end to end in memory, and the first is the largest.

    It cuts the first dimension. Where ranks outnumber a stack of matrices, such as experts, it cuts each matrix too.
    """
    if len(box) != 3 or shards < 2 * len(box[0]):
        return [nth_chunk(box[0], shards, shard), *box[1:]]
    parts = next(count for count in range(shards // len(box[0]), 0, -1) if len(box[1]) % count == 0)
    matrix, part = divmod(shard, parts)
    return [box[0][matrix : matrix + 1], nth_chunk(box[1], parts, part), box[2]]


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def within(part: range, whole: range) -> slice:
    """Returns where `part` lies in an array that holds `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start) if part else slice(0, 0)


def ring_share(length: int, ring_size: int, rank: int) -> list[range]:
    """Returns the places in the stream of the tokens that a ring rank holds."""
    if ring_size == 1:
        return [range(length)]
    parts = chunks(range(length), 2 * ring_size)
    return [parts[rank], parts[-1 - rank]]


def token_share(length: int, layout: Layout, ring_rank: int, sp_rank: int) -> list[range]:
    """Returns the places of a rank's tokens. The sp ranks split their ring rank's parts, laid end to end."""
    parts = ring_share(length, layout.ring, ring_rank)
    size = len(parts[0])
    own = chunks(range(size * len(parts)), layout.sp)[sp_rank]
    return [part[max(own.start - i * size, 0) : max(own.stop - i * size, 0)] for i, part in enumerate(parts)]
