"""The kernels that know nothing of documents or windows: the CPU's, and plain matmuls."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ....parallel_state import torch_private
from ...memory import MOST_SCORES
from ..masks import Mask
from .interface import Gradients, Kernel, Needs, segments


class _Call(NamedTuple):
    """`batch` equal problems. Query j is aligned with key `j + shift`, counted within the slices."""

    queries: slice
    keys: slice
    batch: int = 1
    shift: int | None = None  # It is None for whole segments that need no band.


class _DenseKernel(Kernel):
    """Covers a `Mask` with calls on [batch, heads, tokens, head_size]. A window is cut into short bands of queries."""

    @abstractmethod
    def _band_rows(self, q: Tensor, keys: int, mask: Mask) -> int | None:
        """Tells how many queries a band has. None takes a segment of so many keys whole."""

    @abstractmethod
    def _forward(self, *qkv: Tensor, causal: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _backward(self, *tensors: Tensor, causal: bool, bias: Tensor | None) -> Gradients: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        outs, lses = [], []
        for call in self._calls(q, mask):
            qkv = _dense(q, call.queries, call), _dense(k, call.keys, call), _dense(v, call.keys, call)
            out, lse = self._forward(*qkv, causal=mask.causal and call.shift is None, bias=_bias(call, mask, q))
            outs.append(_packed(out))
            lses.append(_packed(lse))
        return (outs[0], lses[0].T) if len(outs) == 1 else (torch.cat(outs), torch.cat(lses).T)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        def gradients(call: _Call) -> Gradients:
            rows = [_dense(x, call.queries, call) for x in (grad, q, out, lse.T)]
            tensors = *rows[:2], _dense(k, call.keys, call), _dense(v, call.keys, call), *rows[2:]
            causal = mask.causal and call.shift is None
            dq, dk, dv = self._backward(*tensors, causal=causal, bias=_bias(call, mask, q))
            return _packed(dq), _packed(dk), _packed(dv)

        calls = list(self._calls(q, mask))
        if len(calls) == 1 and calls[0].shift is None:
            return gradients(calls[0])
        wide = torch.promote_types(q.dtype, torch.float32)  # Bands share keys.
        dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape, dtype=wide), v.new_zeros(v.shape, dtype=wide)
        for call in calls:
            dq[call.queries], dk_part, dv_part = gradients(call)
            dk[call.keys] += dk_part
            dv[call.keys] += dv_part
        return dq, dk.to(k.dtype), dv.to(v.dtype)

    def _calls(self, q: Tensor, mask: Mask) -> Iterator[_Call]:
        for (_, length), alike in groupby(segments(mask), lambda segment: (len(segment[0]), len(segment[1]))):
            run = list(alike)
            if rows := self._band_rows(q, length, mask):
                for queries, keys in run:
                    yield from _bands(queries, keys, mask, rows)
            else:
                (queries, keys), (last_queries, last_keys) = run[0], run[-1]
                yield _Call(slice(queries.start, last_queries.stop), slice(keys.start, last_keys.stop), len(run))


def _bands(queries: range, keys: range, mask: Mask, rows: int) -> Iterator[_Call]:
    for start in range(queries.start, queries.stop, rows):
        stop = min(start + rows, queries.stop)
        aligned = start + keys.stop - queries.stop
        first = keys.start if mask.window_left is None else max(keys.start, aligned - mask.window_left)
        last = aligned + stop - start if mask.causal else keys.stop
        yield _Call(slice(start, stop), slice(first, last), shift=aligned - first)


def _bias(call: _Call, mask: Mask, like: Tensor) -> Tensor | None:
    if call.shift is None:
        return None
    shape = call.queries.stop - call.queries.start, call.keys.stop - call.keys.start
    seen = like.new_ones(shape, dtype=torch.bool)
    if mask.causal:
        seen.tril_(call.shift)
    if mask.window_left is not None:
        seen.triu_(call.shift - mask.window_left)
    return like.new_full(shape, -math.inf).masked_fill_(seen, 0)


def _dense(x: Tensor, tokens: slice, call: _Call) -> Tensor:
    return x[tokens].unflatten(0, (call.batch, -1)).transpose(1, 2)


def _packed(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


class CpuFlash(_DenseKernel):
    key, name = "cpu", "torch's CPU flash attention"

    def unfit(self, needs: Needs) -> str | None:
        return None if needs.device.type == "cpu" else "it runs on a CPU only"

    def _band_rows(self, q: Tensor, keys: int, mask: Mask) -> int | None:
        return 256 if mask.window_left is not None and mask.window_left < keys - 1 else None

    def _forward(self, *qkv: Tensor, causal: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return torch_private.cpu_flash_forward(*qkv, 0.0, causal, attn_mask=bias)

    def _backward(self, *tensors: Tensor, causal: bool, bias: Tensor | None) -> Gradients:
        return torch_private.cpu_flash_backward(*tensors, 0.0, causal, attn_mask=bias)


class Matmuls(_DenseKernel):
    """For what no fused kernel takes, such as fp32 on a GPU. It holds the scores of one band at a time."""

    key, name = "matmuls", "plain matmuls in bands (slow)"

    def __init__(self, most_scores: int = MOST_SCORES) -> None:
        self._most_scores = most_scores

    def takes_narrow_values(self, device: torch.device, head_size: int, value_size: int) -> bool:
        return True

    def _band_rows(self, q: Tensor, keys: int, mask: Mask) -> int:
        return max(1, self._most_scores // (q.shape[1] * mask.longest[1]))

    def _forward(self, *qkv: Tensor, causal: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        q, k, v = (self._by_kv_head(x, qkv[1]) for x in qkv)
        scores = q @ k.mT * q.shape[-1] ** -0.5 + bias
        return (scores.softmax(-1) @ v).flatten(1, 2).to(qkv[0].dtype), scores.logsumexp(-1).flatten(1, 2)

    def _backward(self, *tensors: Tensor, causal: bool, bias: Tensor | None) -> Gradients:
        grad, q, k, v, out, lse = (self._by_kv_head(x, tensors[2]) for x in tensors)
        scale, dtype = q.shape[-1] ** -0.5, tensors[0].dtype
        weights = (q @ k.mT * scale + bias - lse[..., None]).exp()
        grad_scores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
        return (grad_scores @ k).flatten(1, 2).to(dtype), (grad_scores.mT @ q).sum(2), (weights.mT @ grad).sum(2)

    @staticmethod
    def _by_kv_head(x: Tensor, k: Tensor) -> Tensor:
        return x.unflatten(1, (k.shape[1], -1)).to(torch.promote_types(x.dtype, torch.float32))
