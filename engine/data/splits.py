"""Cuts each source into what is trained on and what `data.valid_share` holds out."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from ...parallel_state.errors import Refusal
from ..config.data import DataConfig
from .division import Division
from .megatron_order import split_point
from .shards import Shard, ShardSlice, document_at

NamedShards = tuple[str, Sequence[Shard]]


class Split(NamedTuple):
    """Each side has a slice of every shard, which may be empty."""

    training: list[ShardSlice]
    held_out: list[ShardSlice]

    def side(self, held_out: bool) -> list[ShardSlice]:
        return self.held_out if held_out else self.training

    @classmethod
    def at(cls, shards: Sequence[Shard], cuts: Sequence[tuple[int, int]]) -> "Split":
        """Each cut is the first token and the first document that are held out."""
        pairs = list(zip(shards, cuts, strict=True))
        return cls(
            [ShardSlice(shard, 0, token, 0, document) for shard, (token, document) in pairs],
            [ShardSlice(it, token, it.size - token, first, it.documents - first) for it, (token, first) in pairs],
        )

    @classmethod
    def whole(cls, shards: Sequence[Shard]) -> "Split":
        return cls.at(shards, [(shard.size, shard.documents) for shard in shards])


def splits(sources: Sequence[NamedShards], data: DataConfig, division: Division) -> list[Split]:
    """All ranks call it together."""
    if not (share := data.valid_share):
        return [Split.whole(shards) for _, shards in sources]
    named = [(name, shard) for name, shards in sources for shard in shards]
    if data.megatron_order:
        tokens = division.map(lambda each: split_point(*each, share), named)
    else:
        firsts = zip(sources, division.map(lambda source: _held_out_from(source[1], share), sources), strict=True)
        tokens = [token for (_, shards), first in firsts for token in _in_each(shards, first)]
    places = [(shard, token) for (_, shard), token in zip(named, tokens, strict=True)]
    inside = [(shard, token) for shard, token in places if 0 < token < shard.size]
    numbers = iter(division.map(lambda place: place[0].bounds(place[1], place[1] + 1)[0], inside))
    cuts = ((token, next(numbers) if 0 < token < it.size else it.documents * bool(token)) for it, token in places)
    return [_checked(name, Split.at(shards, [*islice(cuts, len(shards))]), share) for name, shards in sources]


def _held_out_from(shards: Sequence[Shard], share: float) -> int:
    """Returns the source's first held-out token. Those are the last documents that hold `share` of it.

    If that would be all of them, the first document is kept for training.
    """
    starts = [0, *accumulate(shard.size for shard in shards)]
    token = min(int(starts[-1] * (1 - share)), starts[-1] - 1)
    index = bisect_right(starts, token) - 1
    document = document_at(shards[index], token - starts[index])
    return starts[index] + document.start or document.stop


def _in_each(shards: Sequence[Shard], token: int) -> list[int]:
    """Returns how many tokens of each shard lie before this one of the source."""
    starts = accumulate((shard.size for shard in shards), initial=0)
    return [min(max(token - start, 0), shard.size) for start, shard in zip(starts, shards, strict=False)]


def _checked(name: str, split: Split, share: float) -> Split:
    if not all(any(part.size for part in side) for side in split):
        raise Refusal(
            f"data.valid_share={share} holds out whole documents, and {name} has too few to share: "
            f"{sum(part.shard.documents for part in split.training):,}. Give it more, or use data.valid instead."
        )
    return split
