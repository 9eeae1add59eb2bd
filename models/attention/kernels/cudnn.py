"""cuDNN's attention, through torch.

It takes one dense problem at a time and builds a plan for every new shape, which packed documents would make it do in
each step. So it gets only the long documents, where the time goes, padded to one of a few lengths. Short documents and
windows go to a variable-length kernel.
"""

import math
from functools import lru_cache
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from ....parallel_state import torch_private
from ...ops.libraries import capability, cudnn_version
from ..masks import Mask
from .flash import CudaFlash
from .interface import Gradients, Kernel, Needs, fused_unfit, segments

LENGTHS_AN_OCTAVE = 16
# Heads × queries × keys. An estimate: below this, an H100 finishes sooner than the host makes the next call.
LEAST_SCORES = 2**28


class Cudnn(Kernel):
    key, name = "cudnn", "cuDNN, with torch's flash attention for short documents and windows"

    def __init__(self, rest: Kernel | None = None, shortest: int = 2048, least_scores: int = 0) -> None:
        self._rest, self.shortest, self._least_scores = rest or CudaFlash(), shortest, least_scores

    def for_self_test(self) -> Kernel:
        return Cudnn(self._rest, self.shortest)

    def missing(self) -> str | None:
        return self._rest.missing() if cudnn_version() >= 90000 else "torch finds no cuDNN 9 that it can use"

    def unfit(self, needs: Needs) -> str | None:
        if needs.deterministic:
            return "it cannot do train.deterministic=true"
        wide_heads = capability(needs.device) == (9, 0) and cudnn_version() >= 91000
        return fused_unfit(needs, (8, 0), 256 if wide_heads else 128)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        results = []
        for queries, keys, rest in _parts(mask, self.shortest_for(q.shape[1])):
            qkv = q[queries], k[keys], v[keys]
            results.append(self._rest.forward(*qkv, rest) if rest else _forward(*qkv, mask.causal))
        outs, lses = zip(*results, strict=True)
        return results[0] if len(results) == 1 else (torch.cat(outs), torch.cat(lses, dim=1))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        results = []
        for queries, keys, rest in _parts(mask, self.shortest_for(q.shape[1])):
            tensors = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries]
            results.append(self._rest.backward(*tensors, rest) if rest else _backward(*tensors, mask.causal))
        dq, dk, dv = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
        return dq, dk, dv

    def shortest_for(self, heads: int) -> int:
        """Returns the shortest document that is worth a call of its own."""
        return max(self.shortest, math.isqrt(self._least_scores // heads))


def _padded(length: int) -> int:
    step = max(1, 2 ** (length.bit_length() - 1) // LENGTHS_AN_OCTAVE)
    return -(-length // step) * step


@lru_cache(maxsize=64)  # All layers then share each mask's copy on the device.
def _parts(mask: Mask, shortest: int) -> list[tuple[slice, slice, Mask | None]]:
    """Splits queries and keys into single segments for cuDNN, and runs of them with a mask for the other kernel."""

    def suits(segment: tuple[range, range]) -> bool:
        queries, keys = map(len, segment)
        # Padding after the last key must stay out of sight, and only a causal mask hides it.
        exact = queries == keys if mask.causal else keys == _padded(keys)
        return exact and min(queries, keys) >= shortest and (mask.window_left is None or mask.window_left >= keys - 1)

    parts = []
    for dense, run in groupby(segments(mask), suits):
        for group in ([segment] for segment in run) if dense else [list(run)]:
            sides = list(zip(*group, strict=True))
            queries, keys = (slice(side[0].start, side[-1].stop) for side in sides)
            cu_q, cu_k = ((0, *(span.stop - side[0].start for span in side)) for side in sides)
            parts.append((queries, keys, None if dense else Mask(cu_q, cu_k, mask.causal, mask.window_left)))
    return parts


def _dense(x: Tensor) -> Tensor:
    """Keeps to one layout: torch finds a plan by the strides of Q, K and V, and trusts that the others' match."""
    missing = _padded(len(x)) - len(x)
    return (F.pad(x, (0, 0, 0, 0, 0, missing)) if missing else x).contiguous()[None].transpose(1, 2)


def _packed(x: Tensor, like: Tensor) -> Tensor:
    return x[0].transpose(0, 1)[: len(like)]


def _forward(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch_private.cudnn_forward(*map(_dense, (q, k, v)), None, True, 0.0, causal)
    return _packed(out, q), lse.reshape(q.shape[1], -1)[:, : len(q)]


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool) -> Gradients:
    """A padded query has a gradient of zero, so it adds nothing to any key's."""
    queries, keys = _padded(len(q)), _padded(len(k))
    lse = F.pad(lse, (0, queries - len(q))).contiguous()[None, :, :, None]
    seed = q.new_zeros((), dtype=torch.int64)
    no_dropout_bias_or_cu_seqlens = seed, seed, None, None, None
    tensors = *map(_dense, (grad, q, k, v, out)), lse
    dq, dk, dv = torch_private.cudnn_backward(*tensors, *no_dropout_bias_or_cu_seqlens, queries, keys, 0.0, causal)
    return _packed(dq, q), _packed(dk, k), _packed(dv, v)
