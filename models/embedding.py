"""The embedding, with the vocabulary split over tp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel_state.collectives import all_gather, reduce_scatter
from ..parallel_state.layout import chunks
from ..parallel_state.manager import Group
from .ops.main_grad import has_main_grad, main_grad_of


class VocabParallelEmbedding(nn.Module):
    """It maps [tokens] to [tokens / tp, hidden]."""

    def __init__(
        self, weight: nn.Parameter, vocab_size: int, tp: Group, padding_id: int | None = None, scale: float = 1
    ) -> None:
        super().__init__()
        self.weight, self._tp, self._scale = weight, tp, scale
        self._ids = chunks(range(vocab_size), tp.size)[tp.rank]
        self._padding_id = padding_id

    def forward(self, origin: Tensor, tokens: Tensor) -> Tensor:
        """`origin` stands for the stream before there is one: the backward pass ends there, even if nothing learns."""
        x: Any = _Lookup.apply(origin, self.weight, tokens, self)
        return x if self._scale == 1 else x * x.new_full((), self._scale)  # Transformers rounds the scale too.

    def look_up(self, tokens: Tensor) -> Tensor:
        rows, own = self._rows(tokens)
        x = F.embedding(rows, self.weight)
        return x if self._tp.size == 1 else reduce_scatter(torch.where(own, x, 0), self._tp).wait()

    def add_gradient(self, total: Tensor, tokens: Tensor, grad: Tensor) -> None:
        """`total` is fp32, since a frequent token's gradient is a long sum."""
        (rows, own), grad = self._rows(tokens), all_gather(grad, self._tp).wait()
        if self._padding_id is not None:
            own &= tokens[:, None] != self._padding_id
        if self._tp.size > 1 or self._padding_id is not None:
            grad = torch.where(own, grad, 0)
        total.index_add_(0, rows, grad.to(total.dtype))

    def _rows(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a row of this rank's table for each token, and whether it is that token's."""
        rows = tokens - self._ids.start
        clamped = rows.clamp(0, len(self._ids) - 1) if self._tp.size > 1 else rows
        return clamped, (rows == clamped)[:, None]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, origin: Tensor, weight: Tensor, tokens: Tensor, embedding: VocabParallelEmbedding) -> Tensor:
        ctx.tokens, ctx.embedding = tokens, embedding
        return embedding.look_up(tokens)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, total = ctx.embedding.weight, None
        if has_main_grad(weight):
            ctx.embedding.add_gradient(main_grad_of(weight).claim(weight, overwrites=False)[0], ctx.tokens, grads[0])
        elif weight.requires_grad:
            total = torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
            ctx.embedding.add_gradient(total, ctx.tokens, grads[0])
        return grads[0].new_empty(0), total, None, None
