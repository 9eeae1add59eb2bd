"""Mixers whose cache is split by head: each head's state stays on the rank that mixed the end of the prompt for it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ...parallel_state.layout import within
from ..delta.convolution import Convolving, kernel_inputs
from ..execution import Context
from ..memory import CONVOLVED_VALUES
from ..mixers.gated_delta import GatedDelta
from ..mixers.mixing import project
from ..spec import Weights
from .cache import Cache
from .interface import Decoding


class _ByHead(Decoding):
    def __call__(self, x: Tensor, weights: Weights, context: Context, caches: Sequence[Cache]) -> Tensor:
        mixer, inputs = self._layer.mixer, project([x], weights, self._layer, self._ops, self._ops)
        out = x.new_zeros(*inputs[0].shape[:2], mixer.head_dim)
        for row, cache in enumerate(caches):
            states, token = cache.states[context.layer], slice(row, row + 1)
            if not cache.length and not self._rank:  # No pass over a prompt has shared out the heads.
                states[self._heads] = []
            for heads, state in states.items():
                own, own_weights = within(heads.query, self._heads.query), self._for_heads(weights, heads)[mixer.name]
                own_inputs = [each[token, own] for each in inputs]
                out[token, own] = self._advance(state, own_inputs, own_weights, context.batch.positions[token])
        return self._from_all(out).sum(0)  # Each head is zero on all ranks but one.

    @abstractmethod
    def _advance(self, state: list[Tensor], inputs: list[Tensor], weights: Weights, position: Tensor) -> Tensor:
        """Returns one token's output, and changes `state`, which is empty at the start of a sequence."""


class DeltaDecoding(_ByHead):
    """Its state is the convolution's last inputs and the rule's matrix, neither of which grows."""

    def _advance(self, state: list[Tensor], inputs: list[Tensor], weights: Weights, position: Tensor) -> Tensor:
        mixer, (qkv, ba) = cast(GatedDelta, self._layer.mixer), inputs
        wide, value_heads = torch.promote_types(qkv.dtype, torch.float32), qkv.shape[1] * mixer.values_per_key
        before, matrix = state or (
            qkv.new_zeros(mixer.taps - 1, *qkv.shape[1:]),
            qkv.new_zeros(value_heads, mixer.key_dim, mixer.value_dim, dtype=wide),
        )
        head_weights = [each.to(wide) for each in mixer.head_weights(weights)]
        eagerly = Convolving(compile=False, tile_values=CONVOLVED_VALUES["cpu"])
        convolved = kernel_inputs(qkv, ba, before, position, head_weights, mixer.key_dim, eagerly)
        q, k, v, g, beta = (each.to(wide).view(each.shape[1], 1, -1) for each in convolved)
        q, k = (each.repeat_interleave(mixer.values_per_key, dim=0) for each in (q, k))
        matrix = matrix * g.exp()
        matrix = matrix + k.mT @ (beta * (v - k @ matrix))
        state[:] = torch.cat([before, qkv])[1:], matrix
        return (q @ matrix).view(1, -1, mixer.head_dim)


class WholeDecoding(_ByHead):
    """A plugin's `mix` states no recurrence, so it keeps its inputs, and mixes them all again for each token."""

    def _advance(self, state: list[Tensor], inputs: list[Tensor], weights: Weights, position: Tensor) -> Tensor:
        state[:] = [torch.cat(both) for both in zip(state, inputs, strict=True)] if state else inputs
        return self._layer.mixer.mix(list(state), weights, torch.arange(len(state[0]), device=position.device))[-1:]
