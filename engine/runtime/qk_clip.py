"""QK-clip: after an update, shrinks the rows of Q and K behind each head whose attention logits grew too large.

Kernels give no logits, so it goes by the log-sum-exp. That lies above the largest logit by at most the logarithm of the
number of keys, and by next to nothing in a head that is as sharp as these are.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...models.ops.transfers import copy_to
from ...models.spec import ModelSpec
from ...parallel_state.pieces import Piece


class _Rows(NamedTuple):
    """This rank's shard of one weight or bias that makes logits."""

    shard: Tensor
    layer: int
    sharers: int  # So many neighbouring query heads are scaled alike.
    heads: Tensor  # It has each row's group of those heads,
    powers: Tensor  # and this the power of their factor that the row takes.


class QkClip:
    def __init__(self, spec: ModelSpec, limit: float, weights: dict[str, Piece]) -> None:
        self._limit = limit
        self._shards: list[_Rows] = []
        self._head_counts = [layer.mixer.num_heads for layer in spec.layers]
        for index, layer in enumerate(spec.layers):
            for name, (sharers, sections) in layer.mixer.logit_rows.items():
                for kind in "weight", "bias":
                    if piece := weights.get(f"model.layers.{index}.{layer.mixer.name}.{name}.{kind}"):
                        powers = torch.cat([torch.full([size], float(power)) for size, power in sections])
                        own = piece.ranges[0]
                        rows = torch.arange(own.start, own.start + len(own))
                        heads = rows // (piece.full_shape[0] * sharers // layer.mixer.num_heads)
                        heads, powers = (copy_to(piece.data.device, x) for x in (heads, powers[rows % len(powers)]))
                        self._shards.append(_Rows(piece.data, index, sharers, heads, powers))

    def __call__(self, largest_lse: Tensor) -> None:
        """Takes [layers, heads], over all ranks. A head under the limit is multiplied by exactly 1."""
        shares = self._limit / largest_lse.clamp(min=self._limit)
        for shard, layer, sharers, heads, powers in self._shards:
            by_group = shares[layer, : self._head_counts[layer]].view(-1, sharers).amin(1)
            shard.mul_(by_group[heads].pow(powers).view(-1, *[1] * (shard.dim() - 1)))
