"""The Ulysses all-to-all: from some tokens of all heads to all tokens of some heads, and back.

Tensors are [tokens, heads, head_size], and the two directions are each other's adjoints. Each tensor travels by itself,
so that a kernel reads the receive buffer and writes the send buffer. On the tokens' side the heads may also take two
axes, [tokens, parts, heads of a part, head_size]. If each part is one rank's and is contiguous, nothing is copied.
"""

from collections.abc import Sequence

from torch import Tensor

from ...parallel_state.collectives import Pending, all_to_all, assemble, ready
from ...parallel_state.layout import within
from ...parallel_state.manager import Group
from .heads import Heads


class AllToAll:
    """It is among `ranks` of sp, or all of them. Meanwhile every other rank of sp must be in one of its own."""

    def __init__(self, heads: Heads, sp: Group, ranks: range | None = None) -> None:
        ranks = ranks or range(sp.size)
        shares = heads.over_ranks(len(ranks))
        self.heads, self.own, self._size = heads, shares[ranks.index(sp.rank)], len(ranks)
        self.query = HeadSplit(heads.query, [share.query for share in shares], sp, ranks)
        self.kv = HeadSplit(heads.kv, [share.kv for share in shares], sp, ranks)

    def to_heads(self, query_like: list[Tensor], kv_like: list[Tensor]) -> Pending[list[Tensor]]:
        """Every rank has equally many tokens. A KV head goes to every rank that reads it."""
        pairs = self.with_splits(query_like, kv_like)
        return together([each.to_heads(each.packed(x), [len(x)] * self._size) for each, x in pairs])

    def to_tokens(self, query_like: list[Tensor], kv_like: list[Tensor]) -> Pending[list[Tensor]]:
        """What several ranks hold for one KV head is summed."""
        pairs = self.with_splits(query_like, kv_like)
        arriving = [each.to_tokens(x, [len(x) // self._size] * self._size) for each, x in pairs]
        return together([each.then(lambda x: x.flatten(1, -2)) for each in arriving])

    def with_splits(self, query_like: Sequence[Tensor], kv_like: Sequence[Tensor]) -> list[tuple["HeadSplit", Tensor]]:
        return [(self.query, x) for x in query_like] + [(self.kv, x) for x in kv_like]


class HeadSplit:
    """The all-to-all of one kind of tensor, of whose heads the i-th of `ranks` gets `spans[i]`."""

    def __init__(self, heads: range, spans: list[range], sp: Group, ranks: range) -> None:
        self._heads, self._spans, self._sp, self._ranks = heads, spans, sp, ranks
        self._index, distinct = ranks.index(sp.rank), list(dict.fromkeys(spans))
        self._copies, self._width = len(spans) // len(distinct), len(spans[0])
        # Equal parts that each go to equally many ranks can be packed in one launch.
        self._is_regular = (
            len(distinct) * self._width == len(heads) > 0
            and all(len(span) == self._width for span in spans)
            and spans == [span for span in distinct for _ in range(self._copies)]
        )
        self.parts = len(spans) if self._is_regular and self._copies == 1 else 1  # So many spare it a copy.

    def packed(self, x: Tensor) -> Tensor:
        """Returns the messages end to end, with a row for each head of each token."""
        tokens, size, head_size = len(x), len(self._ranks), x.shape[-1]
        if size == 1:
            return x.flatten(1, -2)
        if parts_of(x) == self.parts == size:
            return x.transpose(0, 1).contiguous().flatten(0, 2)
        send = x.new_empty(tokens * sum(map(len, self._spans)), head_size)
        if self.parts == size:
            copy_heads(send.view(size, tokens, self._width, head_size).transpose(0, 1), x)
        elif self._is_regular:
            shape = size // self._copies, self._copies, tokens, self._width, head_size
            send.view(shape).copy_(x.reshape(tokens, shape[0], 1, *shape[3:]).movedim(0, 2))
        else:
            x = x.flatten(1, -2)
            for message, span in zip(self._messages(send, tokens), self._spans, strict=True):
                message.copy_(x[:, within(span, self._heads)])
        return send

    def to_heads(self, packed: Tensor, counts: Sequence[int]) -> Pending[Tensor]:
        """The i-th of the ranks has `counts[i]` tokens."""
        if len(self._ranks) == 1:
            return ready(packed)
        by_tokens, by_heads = self._sizes(counts)
        shape = sum(counts), len(self._spans[self._index]), packed.shape[-1]
        return all_to_all(packed, by_tokens, by_heads, self._sp).then(lambda rows: rows.view(shape))

    def to_tokens(self, x: Tensor, counts: Sequence[int]) -> Pending[Tensor]:
        """The result's heads take two axes if that spares a copy."""
        if len(self._ranks) == 1:
            return ready(x)
        (by_tokens, by_heads), tokens = self._sizes(counts), counts[self._index]
        received = all_to_all(x.flatten(0, 1), by_heads, by_tokens, self._sp)
        return received.then(lambda rows: self._unpacked(rows, tokens))

    def _unpacked(self, rows: Tensor, tokens: int) -> Tensor:
        if not self._is_regular:
            return assemble(self._messages(rows, tokens), self._spans, self._heads, dim=1)
        copies = rows.view(len(self._ranks) // self._copies, self._copies, tokens, self._width, rows.shape[1])
        return (copies[:, 0] if self._copies == 1 else copies.sum(1)).transpose(0, 1)

    def _messages(self, rows: Tensor, tokens: int) -> list[Tensor]:
        messages = zip(rows.split([tokens * len(span) for span in self._spans]), self._spans, strict=True)
        return [message.view(tokens, len(span), rows.shape[1]) for message, span in messages]

    def _sizes(self, counts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Returns the rows that this rank shares with each rank of sp: of its own tokens, and of its own heads."""
        before, after = [0] * self._ranks.start, [0] * (self._sp.size - self._ranks.stop)
        by_tokens = [counts[self._index] * len(span) for span in self._spans]
        by_heads = [count * len(self._spans[self._index]) for count in counts]
        return before + by_tokens + after, before + by_heads + after


def together(arriving: list[Pending[Tensor]]) -> Pending[list[Tensor]]:
    return Pending(lambda: [each.wait() for each in arriving])


def parts_of(x: Tensor) -> int:
    return x.shape[1] if x.dim() == 4 else 1


def by_token(x: Tensor, parts: int) -> Tensor:
    """Views [parts × tokens, heads of a part, head_size] with the tokens first."""
    return x if parts == 1 else x.unflatten(0, (parts, -1)).transpose(0, 1)


def stacked(x: Tensor) -> Tensor:
    """It undoes `by_token`."""
    return x if x.dim() == 3 else x.transpose(0, 1).flatten(0, 1)


def copy_heads(target: Tensor, source: Tensor) -> None:
    """Copies in one launch between tensors whose heads are in different numbers of parts, one dividing the other."""
    few, many = sorted((parts_of(target), parts_of(source)))
    shape = len(source), few, many // few, source.shape[1:-1].numel() // many, source.shape[-1]
    target.view(shape).copy_(source.view(shape))
