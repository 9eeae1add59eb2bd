"""Who sees whom, as boundaries on the host. No mask over the sequence is ever built.

A micro-batch is one stream of tokens, cut into documents at `cu_seqlens`. A ring deals the stream out in
2 × ring chunks, and rank r takes the r-th from each end, which gives every rank the same causal work.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from ...parallel_state.layout import overlap, ring_share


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
        if device not in self._copies:
            cu_seqlens = [self.cu_seqlens_q, self.cu_seqlens_k]
            on_host = torch.tensor(cu_seqlens, dtype=torch.int32, pin_memory=device.type == "cuda")
            self._copies[device] = on_host.to(device, non_blocking=True)
        return self._copies[device][0], self._copies[device][1]


@dataclass(frozen=True)
class Block:
    """One kernel call: a run of one rank's queries against a run of one rank's keys, counted within those ranks."""

    queries: range
    keys: range
    mask: Mask


class RingPlan:
    """The work of one ring rank for one micro-batch and window. Blocks that the masks leave empty do not appear."""

    def __init__(self, cu_seqlens: Sequence[int], window: int | None, ring_size: int, rank: int) -> None:
        self.blocks = [blocks_between(cu_seqlens, window, ring_size, rank, source) for source in range(ring_size)]
        self.wanted = [_keys_used(blocks) for blocks in self.blocks]  # This rank reads these of each rank's keys.
        self.offered = [  # Each rank reads these of this rank's keys.
            _keys_used(blocks_between(cu_seqlens, window, ring_size, reader, rank)) for reader in range(ring_size)
        ]


def blocks_between(
    cu_seqlens: Sequence[int], window: int | None, ring_size: int, reader: int, source: int
) -> list[Block]:
    """Returns the blocks in which `reader`'s queries see `source`'s keys."""
    window_left = None if window is None else window - 1
    blocks = []
    for i, query_chunk in enumerate(ring_share(cu_seqlens[-1], ring_size, reader)):
        for j, key_chunk in enumerate(ring_share(cu_seqlens[-1], ring_size, source)):
            if key_chunk.start > query_chunk.start:
                continue
            on_diagonal = key_chunk == query_chunk
            for block in (_diagonal if on_diagonal else _below_diagonal)(
                cu_seqlens, window_left, query_chunk, key_chunk
            ):
                queries = _moved(block.queries, i * len(query_chunk) - query_chunk.start)
                blocks.append(Block(queries, _moved(block.keys, j * len(key_chunk) - key_chunk.start), block.mask))
    return blocks


def _diagonal(cu_seqlens: Sequence[int], window_left: int | None, chunk: range, _: range) -> list[Block]:
    inner = cu_seqlens[bisect_right(cu_seqlens, chunk.start) : bisect_left(cu_seqlens, chunk.stop)]
    cuts = (0, *(bound - chunk.start for bound in inner), len(chunk))
    return [Block(chunk, chunk, Mask(cuts, cuts, causal=True, window_left=window_left))]


def _below_diagonal(
    cu_seqlens: Sequence[int], window_left: int | None, query_chunk: range, key_chunk: range
) -> list[Block]:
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
        Block(rows, keys, Mask((0, len(rows)), (0, len(keys)), causal=False, window_left=back))
        for rows, back in parts
        if rows and keys
    ]


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _keys_used(blocks: list[Block]) -> range:
    return range(min(b.keys.start for b in blocks), max(b.keys.stop for b in blocks)) if blocks else range(0)
