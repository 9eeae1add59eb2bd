"""The Ulysses all-to-all: from some tokens of all heads to all tokens of some heads, and back.

Tensors are [tokens, heads, head_size]. Everything that travels at one moment shares one all-to-all, and the two
directions are each other's adjoints.
"""

import torch
from torch import Tensor

from ...parallel_state.collectives import Pending, all_to_all, assemble, ready
from ...parallel_state.layout import within
from ...parallel_state.manager import Group
from .heads import Heads


class AllToAll:
    def __init__(self, heads: Heads, sp: Group) -> None:
        self.heads, self._sp = heads, sp
        self._shares = heads.over_ranks(sp.size)
        self.own = self._shares[sp.rank]

    def to_heads(self, query_like: list[Tensor], kv_like: list[Tensor]) -> Pending[list[Tensor]]:
        """The results are views of the receive buffer. A KV head goes to every rank that reads it."""
        tensors = query_like + kv_like
        if self._sp.size == 1:
            return ready(tensors)
        tokens, _, head_size = tensors[0].shape
        wholes, spans, sizes = self._layout(len(query_like), len(kv_like), tokens)
        send = tensors[0].new_empty(sum(sizes), head_size)
        for message, share in zip(send.split(sizes), spans, strict=True):
            parts = [x[:, within(span, whole)] for x, span, whole in zip(tensors, share, wholes, strict=True)]
            torch.cat(parts, dim=1, out=message.view(tokens, len(message) // tokens, head_size))
        received = all_to_all(send, sizes, [sizes[self._sp.rank]] * self._sp.size, self._sp)
        return received.then(lambda rows: _unpacked(rows, self._sp.size * tokens, spans[self._sp.rank]))

    def to_tokens(self, query_like: list[Tensor], kv_like: list[Tensor]) -> Pending[list[Tensor]]:
        """What several ranks hold for one KV head is summed."""
        tensors = query_like + kv_like
        if self._sp.size == 1:
            return ready(tensors)
        tokens = len(tensors[0]) // self._sp.size
        wholes, spans, sizes = self._layout(len(query_like), len(kv_like), tokens)

        def join(rows: Tensor) -> list[Tensor]:
            by_rank = [_unpacked(part, tokens, share) for part, share in zip(rows.split(sizes), spans, strict=True)]
            by_tensor = zip(zip(*by_rank, strict=True), zip(*spans, strict=True), wholes, strict=True)
            return [assemble(parts, their_spans, whole, dim=1) for parts, their_spans, whole in by_tensor]

        send = (tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=1)).flatten(0, 1)
        return all_to_all(send, [sizes[self._sp.rank]] * self._sp.size, sizes, self._sp).then(join)

    def _layout(self, query_like: int, kv_like: int, tokens: int) -> tuple[list[range], list[list[range]], list[int]]:
        """Returns the heads of each tensor, in all and on each rank, and the rows of each rank's message."""
        whole, *by_rank = ([heads.query] * query_like + [heads.kv] * kv_like for heads in [self.heads, *self._shares])
        return whole, by_rank, [tokens * sum(map(len, share)) for share in by_rank]


def _unpacked(message: Tensor, tokens: int, spans: list[range]) -> list[Tensor]:
    """Returns a view of each tensor in a message, which has a row for each head of each token."""
    counts = [len(span) for span in spans]
    return list(message.unflatten(0, (tokens, sum(counts))).split(counts, dim=1))
