"""Megatron's parallel layers. Between them, activations are split along the sequence over tp.

A module owns its parameters; `local()` hands out the plain tensors that this rank computes with. Blocks call the
functions on those, so that several linears can share one matmul and compiled code sees no modules and no DTensors.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel_state.collectives import all_gather, differentiable, reduce_scatter, regroup
from ..parallel_state.layout import chunks
from ..parallel_state.manager import Group, ProcessGroupManager
from .matmuls import column_matmul, row_matmul
from .parameters import local, tp_parameter


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def outputs(self, span: slice) -> "Linear":
        return Linear(self.weight[span], None if self.bias is None else self.bias[span])


def column_linear(x: Tensor, linears: Sequence[Linear], tp: Group, gradient_only: bool = False) -> list[Tensor]:
    """Several column-parallel linears of one input, with one gather and one matmul."""
    weights = [linear.weight for linear in linears]
    joined = column_matmul(x, weights, tp.size, tp.rank, tp.name, gradient_only)
    outputs = joined.split([len(weight) for weight in weights], dim=1)
    return [y if linear.bias is None else y + linear.bias for y, linear in zip(outputs, linears, strict=True)]


def row_linear(x: Tensor, linear: Linear, tp: Group, gradient_only: bool = False) -> Tensor:
    y = row_matmul(x, linear.weight, tp.size, tp.rank, tp.name, gradient_only)
    return y if linear.bias is None else y + linear.bias


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


class _SplitLinear(nn.Module):
    """`features[r]` is what tp rank r computes with.

    Weights are always stored in even shards, so no copy counts twice in the gradient norm or a checkpoint. Where whole
    heads do not fall on those shards, as with fewer KV heads than ranks, the rows are exchanged before use.
    """

    def __init__(self, size: int, groups: ProcessGroupManager, features: Sequence[range] | None) -> None:
        super().__init__()
        self.tp = groups.tp
        self._stored = chunks(range(size), self.tp.size)
        self._used = list(features or self._stored)

    def _features(self, shard: Tensor) -> Tensor:
        if self._used == self._stored:
            return shard
        fetch = partial(regroup, have=self._stored, want=self._used, group=self.tp)
        return differentiable(shard, fetch, partial(regroup, have=self._used, want=self._stored, group=self.tp))


class ColumnParallelLinear(_SplitLinear):
    """[tokens / tp, in] -> [tokens, out / tp]"""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool,
        groups: ProcessGroupManager,
        features: Sequence[range] | None = None,
    ) -> None:
        super().__init__(outputs, groups, features)
        self.weight = tp_parameter((outputs, inputs), 0, groups)
        self.bias = tp_parameter((outputs,), 0, groups) if bias else None

    def local(self) -> Linear:
        bias = None if self.bias is None else self._features(local(self.bias))
        return Linear(self._features(local(self.weight)), bias)

    def forward(self, x: Tensor) -> Tensor:
        return column_linear(x, [self.local()], self.tp)[0]


class RowParallelLinear(_SplitLinear):
    """[tokens, in / tp] -> [tokens / tp, out]"""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool,
        groups: ProcessGroupManager,
        features: Sequence[range] | None = None,
    ) -> None:
        super().__init__(inputs, groups, features)
        self.weight = tp_parameter((outputs, inputs), 1, groups)
        self.bias = tp_parameter((outputs,), None, groups) if bias else None

    def local(self) -> Linear:
        return Linear(self._features(local(self.weight).T).T, None if self.bias is None else local(self.bias))

    def forward(self, x: Tensor) -> Tensor:
        return row_linear(x, self.local(), self.tp)


class RMSNorm(nn.Module):
    """Holds the scale; `rms_norm` applies it."""

    def __init__(self, size: int, groups: ProcessGroupManager) -> None:
        super().__init__()
        self.weight = tp_parameter((size,), None, groups)

    def local(self) -> Tensor:
        return local(self.weight)


class VocabParallelEmbedding(nn.Module):
    """[tokens] -> [tokens / tp, hidden]"""

    def __init__(
        self, vocab_size: int, hidden: int, groups: ProcessGroupManager, padding_id: int | None = None
    ) -> None:
        super().__init__()
        self.tp = groups.tp
        self.weight = tp_parameter((vocab_size, hidden), 0, groups)
        self.ids = chunks(range(vocab_size), self.tp.size)[self.tp.rank]
        own_padding = padding_id is not None and padding_id % vocab_size in self.ids
        self._padding_row = padding_id % vocab_size - self.ids.start if own_padding and padding_id is not None else None

    def forward(self, tokens: Tensor) -> Tensor:
        weight = local(self.weight)
        rows = tokens - self.ids.start
        clamped = rows.clamp(0, len(self.ids) - 1) if self.tp.size > 1 else rows
        # In fp32, or a CPU would sum a frequent token's gradient in bf16. FSDP needs as large a buffer just after.
        x = F.embedding(clamped, weight.float(), self._padding_row).to(weight.dtype)
        if self.tp.size == 1:
            return x
        x = torch.where((rows == clamped)[:, None], x, 0)
        return differentiable(x, lambda x: reduce_scatter(x, self.tp).wait(), lambda x: all_gather(x, self.tp).wait())
