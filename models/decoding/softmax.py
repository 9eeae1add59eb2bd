"""Softmax attention over a cache that is split by token.

A key stays on the rank that held its token, so sp and the ring copy nothing, however few the KV heads are. Each rank
attends to its own keys, and the ranks' results are merged by their log-sum-exp.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..execution import Context
from ..mixers.latent import LatentAttention
from ..mixers.mixing import Call
from ..mixers.softmax import SoftmaxAttention
from ..mixers.softmax_inputs import queries_keys_values
from ..spec import Weights
from .cache import Cache
from .interface import Decoding


class SoftmaxDecoding(Decoding):
    @property
    def _mixer(self) -> SoftmaxAttention:
        return cast(SoftmaxAttention, self._layer.mixer)

    def keep_prompt(self, call: Call, cache: Cache) -> None:
        """Projects once more, since the pass itself sends K and V away, a group of heads at a time."""
        positions = call.context.batch.places - (call.context.batch.length - cache.length)
        first = int(np.searchsorted(positions, self._oldest_seen(cache)))
        if first < len(positions):
            tokens = self._with_tables(call.x, call.context)
            keys_and_values = call.tiles.forward(lambda *given: self._project(*given)[1:], tokens, call.weights)
            cache.keep_prompt(call.context.layer, [x[first:] for x in keys_and_values], positions[first:])

    def __call__(self, x: Tensor, weights: Weights, context: Context, caches: Sequence[Cache]) -> Tensor:
        mixer, (q, k, v) = self._mixer, self._project(self._with_tables(x, context), weights)
        wide = torch.promote_types(q.dtype, torch.float32)
        head_weights = mixer.head_weights(weights[mixer.name])
        out = q.new_zeros(len(caches), q.shape[1], mixer.head_dim, dtype=wide)
        lse = out.new_full((len(caches), q.shape[1], 1), -torch.inf)
        for row, cache in enumerate(caches):
            own = cache.keys_and_values[context.layer]
            if cache.length % self._size == self._rank:  # The ranks take the new tokens in turn.
                own.extend([k[row : row + 1], v[row : row + 1]], np.array([cache.length]))
            own.forget_before(self._oldest_seen(cache))
            if own:
                keys, values = (each.to(q.device) for each in own.tensors)
                out[row], lse[row] = self._attend(q[row], keys, values, head_weights)
        if caches:
            out = self._merged(out, lse, sinks=head_weights[0].to(wide) if mixer.sinks else None)
        return F.pad(out.to(q.dtype), (0, 0, 0, 0, 0, len(q) - len(caches)))

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns each head's output and log-sum-exp, for one token's queries."""
        outs, lses = [], []
        for query, kv in self._heads.uniform_runs():
            scores = _product(q[query].unflatten(0, (len(keys[kv]), -1)), keys[kv].mT) * self._mixer.qk_dim**-0.5
            outs.append(_product(scores.softmax(2), values[kv]).flatten(0, 1))
            lses.append(scores.logsumexp(2, keepdim=True).flatten(0, 1))
        return torch.cat(outs), torch.cat(lses)

    def _merged(self, out: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
        outs, lses = self._from_all(torch.cat([out, lse], dim=2)).split([out.shape[2], 1], dim=3)
        total = lses.logsumexp(0) if sinks is None else torch.logaddexp(lses.logsumexp(0), sinks[:, None])
        return (outs * (lses - total).exp()).sum(0)

    def _oldest_seen(self, cache: Cache) -> int:
        """Returns the first position that the next token attends to."""
        return max(0, cache.length + 1 - self._mixer.window) if self._mixer.window else 0

    def _with_tables(self, x: Tensor, context: Context) -> list[Tensor]:
        return [x, *(context.rotary[self._mixer.rope] if self._mixer.rope else ())]

    def _project(self, tokens: list[Tensor], weights: Weights) -> list[Tensor]:
        return queries_keys_values(tokens, weights, self._layer, self._ops, self._ops)


class LatentDecoding(SoftmaxDecoding):
    """The cache has the rotary key and the latent. It is never expanded: the query and the output are, instead."""

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        mixer = cast(LatentAttention, self._mixer)
        to_keys, to_values = weights[0].split([mixer.unrotated_dim, mixer.head_dim], dim=1)
        rotary, unrotated = q[:, : mixer.query_dim].split([mixer.rope.size, mixer.unrotated_dim], dim=1)
        absorbed = _product(unrotated[:, None], to_keys).transpose(0, 1)
        scores = (_product(rotary[None], keys.mT) + _product(absorbed, values.mT)) * mixer.qk_dim**-0.5
        latents = _product(scores.softmax(2), values).transpose(0, 1)
        return _product(latents, to_values.mT)[:, 0], scores[0].logsumexp(1, keepdim=True)


def _product(small: Tensor, large: Tensor) -> Tensor:
    """Returns the batched matmul in at least fp32. A GPU reads `large`, such as the cache, without widening it."""
    wide = torch.promote_types(large.dtype, torch.float32)
    if large.is_cuda and large.dtype != wide:
        return torch.bmm(small.to(large.dtype), large, out_dtype=wide)
    return small.to(wide) @ large.to(wide)
