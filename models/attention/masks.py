"""Who sees whom, as boundaries on the host. No mask over the sequence is ever built.

A micro-batch is one stream of tokens, cut into documents at `cu_seqlens`. A ring deals the stream out in
2 × ring chunks, and rank r takes the r-th from each end, which gives every rank the same causal work. A placement by
document gives the ranks chunks of its own choosing. The planner counts with this module, so it does not load torch.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from ...parallel_state.layout import overlap, ring_share

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Mask:
    """Separate attention problems laid end to end: the queries of segment i see only the keys of segment i.

    Query j of a segment is aligned with key `j + keys - queries`. If `causal`, it sees none after that key, and it
    never sees more than `window_left` before it. Every query sees at least one key. A segment with a window has no
    more queries than keys, because flash attention would then cut the window on its right too.
    """

    cu_seqlens_q: tuple[int, ...]
    cu_seqlens_k: tuple[int, ...]
    causal: bool
    window_left: int | None

    @cached_property
    def longest(self) -> tuple[int, int]:
        query, key = (
            max(b - a for a, b in pairwise(cu_seqlens)) for cu_seqlens in (self.cu_seqlens_q, self.cu_seqlens_k)
        )
        return query, key

    @cached_property
    def _copies(self) -> dict[torch.device, Tensor]:
        return {}

    def cu_seqlens_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns them as int32 tensors, which are copied once and without making the host wait."""
        import torch

        if device not in self._copies:
            cu_seqlens = [self.cu_seqlens_q, self.cu_seqlens_k]
            on_host = torch.tensor(cu_seqlens, dtype=torch.int32, pin_memory=device.type == "cuda")
            self._copies[device] = on_host.to(device, non_blocking=True)
        return self._copies[device][0], self._copies[device][1]


@dataclass(frozen=True)
class RingBlock:
    """One kernel call: a run of one rank's queries against a run of one rank's keys, counted within those ranks."""

    queries: range
    keys: range
    mask: Mask


class RingPlan:
    """The work of one ring rank for one micro-batch and window. Blocks that the masks leave empty do not appear."""

    def __init__(
        self,
        cu_seqlens: Sequence[int],
        window: int | None,
        ring_size: int,
        rank: int,
        shares: Sequence[Sequence[range]] | None = None,
    ) -> None:
        """`shares` has each rank's chunks of the stream. By default they are the zigzag of all of it."""
        shares = shares or [ring_share(cu_seqlens[-1], ring_size, each) for each in range(ring_size)]
        self.cu_seqlens, self.shares, self.rank = cu_seqlens, shares, rank
        self.ring_size, self.longest_share = ring_size, max(sum(map(len, share)) for share in shares)
        self.blocks = [blocks_between(cu_seqlens, window, shares[rank], source) for source in shares]
        self.wanted = [_keys_used(blocks) for blocks in self.blocks]  # This rank reads these of each rank's keys.
        self.offered = [  # Each rank reads these of this rank's keys.
            _keys_used(blocks_between(cu_seqlens, window, reader, shares[rank])) for reader in shares
        ]


def blocks_between(
    cu_seqlens: Sequence[int], window: int | None, reader: Sequence[range], source: Sequence[range]
) -> list[RingBlock]:
    """Returns the blocks in which the queries of the chunks in `reader` see the keys of those in `source`."""
    window_left = None if window is None else window - 1
    blocks = []
    for query_chunk, query_shift in _with_shifts(reader):
        for key_chunk, key_shift in _with_shifts(source):
            if key_chunk.start > query_chunk.start:
                continue
            on_diagonal = key_chunk == query_chunk
            for block in (_diagonal if on_diagonal else _below_diagonal)(
                cu_seqlens, window_left, query_chunk, key_chunk
            ):
                blocks.append(RingBlock(_moved(block.queries, query_shift), _moved(block.keys, key_shift), block.mask))
    return blocks


def _with_shifts(chunks: Sequence[range]) -> list[tuple[range, int]]:
    """Returns each chunk, and what turns its places in the stream into places among its rank's tokens."""
    return [(chunk, end - chunk.stop) for chunk, end in zip(chunks, accumulate(map(len, chunks)), strict=True)]


def _diagonal(cu_seqlens: Sequence[int], window_left: int | None, chunk: range, _: range) -> list[RingBlock]:
    inner = cu_seqlens[bisect_right(cu_seqlens, chunk.start) : bisect_left(cu_seqlens, chunk.stop)]
    cuts = (0, *(bound - chunk.start for bound in inner), len(chunk))
    return [RingBlock(chunk, chunk, Mask(cuts, cuts, causal=True, window_left=window_left))]


def _below_diagonal(
    cu_seqlens: Sequence[int], window_left: int | None, query_chunk: range, key_chunk: range
) -> list[RingBlock]:
    """Only the document in which the query chunk starts can reach back into an earlier chunk."""
    end = bisect_right(cu_seqlens, query_chunk.start)
    document = range(cu_seqlens[end - 1], cu_seqlens[end])
    queries, keys = overlap(query_chunk, document), overlap(key_chunk, document)
    parts: list[tuple[range, int | None]] = [(queries, None)]
    if keys and window_left is not None:
        keys = overlap(keys, range(queries.start - window_left, keys.stop))
        queries = overlap(queries, range(queries.start, keys.stop + window_left))
        surplus = max(0, len(queries) - len(keys))  # These queries see every key.
        parts = [(queries[:surplus], None), (queries[surplus:], window_left - (queries.stop - keys.stop))]
    return [
        RingBlock(rows, keys, Mask((0, len(rows)), (0, len(keys)), causal=False, window_left=back))
        for rows, back in parts
        if rows and keys
    ]


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _keys_used(blocks: list[RingBlock]) -> range:
    return range(min(b.keys.start for b in blocks), max(b.keys.stop for b in blocks)) if blocks else range(0)
