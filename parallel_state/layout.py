"""Rank arithmetic as a pure value: no torch and no process group."""

import math
from dataclasses import dataclass
from itertools import pairwise, product

from .errors import Refusal

AXES = ("pp", "replicas", "dp", "ring", "sp", "tp")  # Neighbouring ranks share the last axes, the busiest.
SHARD_AXES = ("dp", "ring", "sp")  # FSDP shards the weights over these.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The size of each parallel axis."""

    pp: int = 1
    replicas: int = 1
    dp: int = 1
    ring: int = 1
    sp: int = 1
    tp: int = 1

    @classmethod
    def for_world(cls, world_size: int, **sizes: int) -> "Layout":
        """Returns the layout with the given axes, in which dp is what remains of the world."""
        fixed = math.prod(sizes.values())
        if world_size % fixed:
            factors = " × ".join(f"parallel.{axis}={size}" for axis, size in sizes.items() if size > 1)
            raise Refusal(
                f"{factors} needs a multiple of {fixed} ranks, but the job has {world_size}. "
                f"Give it {fixed} ranks or a multiple (--nproc {fixed}; for `plan`, --ranks), or lower those sizes."
            )
        return cls(dp=world_size // fixed, **sizes)

    @property
    def world_size(self) -> int:
        return self.size(*AXES)

    def size(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, rank: int, *axes: str) -> int:
        """Returns the place of a global rank in its group along `axes`."""
        index = 0
        for axis in sorted(axes, key=AXES.index):
            index = index * self.size(axis) + rank // self._stride(axis) % self.size(axis)
        return index

    def groups(self, *axes: str) -> list[list[int]]:
        """Returns the sets of global ranks that differ only along `axes`."""
        members = self._offsets([axis for axis in AXES if axis in axes])
        firsts = self._offsets([axis for axis in AXES if axis not in axes])
        return [[first + member for member in members] for first in firsts]

    def _stride(self, axis: str) -> int:
        return self.size(*AXES[AXES.index(axis) + 1 :])

    def _offsets(self, axes: list[str]) -> list[int]:
        steps = [range(0, self.size(axis) * self._stride(axis), self._stride(axis)) for axis in axes]
        return [sum(offsets) for offsets in product(*steps)]

    def __str__(self) -> str:
        return " × ".join(f"{axis}{self.size(axis)}" for axis in reversed(AXES) if self.size(axis) > 1) or "one rank"


def padded_length(tokens: int, layout: Layout) -> int:
    """Returns the shortest stream that holds this many tokens and that the ranks can share evenly."""
    unit = layout.size("ring", "sp", "tp") * (2 if layout.ring > 1 else 1)
    return -(-tokens // unit) * unit


def chunks(whole: range, parts: int) -> list[range]:
    """Splits as `torch.chunk` does: equal parts first, then a short one, then empty ones."""
    size = -(-len(whole) // parts)
    return [whole[part * size : (part + 1) * size] for part in range(parts)]


def even_parts(whole: range, parts: int) -> list[range]:
    """Splits into parts whose lengths differ by at most one."""
    cuts = [-(-part * len(whole) // parts) for part in range(parts + 1)]
    return [whole[start:stop] for start, stop in pairwise(cuts)]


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
