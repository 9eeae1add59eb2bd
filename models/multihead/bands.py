"""Attention under any mask that `torch.nn.MultiheadAttention` takes, a band of queries at a time where that saves."""

from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..memory import MOST_SCORES


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
    return mask.to(dtype)


@dataclass(frozen=True, kw_only=True)
class Bands:
    """Tensors are [batch, heads, tokens, features]. The keys may run on past the masks, and those are always seen."""

    padding: Tensor | None  # It is [batch, 1, 1, keys].
    causal_keys: int  # So many keys, from the first, are hidden from earlier queries.
    dropout: float
    need_weights: bool
    sum_weights: bool  # The weights are summed over the heads.

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        batch, heads, queries, _ = q.shape
        # A rank without heads takes the plain path too: no kernel accepts it, and it must join the backward pass.
        plain = self.need_weights or not heads or (self.dropout > 0 and q.is_cpu)
        if not plain and mask is None and (self.padding is None or not self.causal_keys):
            bias = self._bias(q, k, None, None)
            return F.scaled_dot_product_attention(q, k, v, bias, self.dropout, self.causal_keys > 0), None
        rows = max(1, MOST_SCORES // max(1, batch * heads * k.shape[2]))
        if rows >= queries:
            return self._band(q, k, v, mask, 0, plain)
        masks = [None] * queries if mask is None else mask.split(rows, 2)
        bands = [
            checkpoint(self._band, band, k, v, masks[i], i * rows, plain, use_reentrant=False)
            for i, band in enumerate(q.split(rows, 2))
        ]
        outs, weights = zip(*bands, strict=True)
        return torch.cat(outs, 2), torch.cat(weights, 2) if self.need_weights else None

    def _band(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, first: int, plain: bool
    ) -> tuple[Tensor, Tensor | None]:
        bias = self._bias(q, k, mask, first)
        if not plain:
            return F.scaled_dot_product_attention(q, k, v, bias, self.dropout), None
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        if bias is not None:
            scores = scores + bias
        if self.need_weights:
            weights = F.dropout(scores.softmax(-1), self.dropout)
            return weights @ v, weights.sum(1, keepdim=True) if self.sum_weights else weights
        blind = scores.isneginf().all(-1, keepdim=True)  # torch's kernels give zeros for a query that sees no key.
        return F.dropout(scores.masked_fill(blind, 0).softmax(-1), self.dropout) @ v * ~blind, None

    def _bias(self, q: Tensor, k: Tensor, mask: Tensor | None, first: int | None) -> Tensor | None:
        """`first` is the place of the first query, or None where the kernel hides later keys itself."""
        masks = [part for part in (mask, self.padding) if part is not None]
        if self.causal_keys and first is not None:
            masks.append(q.new_ones(q.shape[2], self.causal_keys, dtype=torch.bool).triu_(first + 1))
        if not masks:
            return None
        bias = reduce(torch.add, (additive(part, q.dtype) for part in masks))
        return bias if bias.shape[-1] == k.shape[2] else F.pad(bias, (0, k.shape[2] - bias.shape[-1]))
