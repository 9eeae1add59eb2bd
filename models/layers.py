"""Megatron's parallel layers. Between them, activations are split along the sequence over tp.

A module owns its parameters; `local()` hands out the plain tensors that this rank computes with. Blocks call the
functions on those, so that several linears can share one matmul and compiled code sees no modules and no DTensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel_state.collectives import all_gather, differentiable, reduce_scatter, regroup
from ..parallel_state.layout import chunks
from ..parallel_state.manager import Group, ProcessGroupManager
from .ops import nf4
from .ops.matmuls import column_matmul, row_matmul
from .ops.norms import rms_norm
from .parameters import local, tp_parameter, tp_split_dim


class Linear(NamedTuple):
    """It computes `x Wᵀ + x Aᵀ Bᵀ + bias`. A tree of gradients has this shape too, with None for what is frozen."""

    weight: Any  # dense, or packed as in `nf4`
    bias: Tensor | None
    adapter_a: Tensor | None = None
    adapter_b: Tensor | None = None
    first_column: int = 0  # of a packed weight, which starts at a whole block

    def outputs(self, span: slice) -> "Linear":
        weight, bias, adapter_b = (x if x is None else x[span] for x in (self.weight, self.bias, self.adapter_b))
        return self._replace(weight=weight, bias=bias, adapter_b=adapter_b)


@dataclass(frozen=True)
class Arithmetic:
    """The operations of a block, on this rank's back ends. It is plain data, so that compiled code can hold it."""

    tp: Group = Group()
    eps: float = 1e-6
    fp8: str = "off"
    norm_backend: str = "torch"

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight, self.eps, self.norm_backend)

    def column(self, x: Tensor, linears: Sequence[Linear], gradient_only: bool = False) -> list[Tensor]:
        """Several column-parallel linears of one input, with one gather and one matmul."""
        tp, weights = (self.tp.size, self.tp.rank, self.tp.name), [linear.weight for linear in linears]
        joined = column_matmul(x, weights, *tp, self.fp8, gradient_only)
        outputs = []
        for y, linear in zip(joined.split([len(weight) for weight in weights], dim=1), linears, strict=True):
            if linear.adapter_a is not None:
                y = y + column_matmul(x @ linear.adapter_a.T, [linear.adapter_b], *tp, "off", gradient_only)
            outputs.append(y if linear.bias is None else y + linear.bias)
        return outputs

    def row(self, x: Tensor, linear: Linear, gradient_only: bool = False) -> Tensor:
        tp = self.tp.size, self.tp.rank, self.tp.name
        y = row_matmul(x, linear.weight, linear.first_column, *tp, self.fp8, gradient_only)
        if linear.adapter_b is not None:
            y = y + row_matmul(x, linear.adapter_a, 0, *tp, "off", False) @ linear.adapter_b.T
        return y if linear.bias is None else y + linear.bias


class Weight(nn.Module):
    """One parameter, in a module of its own so that it has its Hugging Face name."""

    def __init__(self, shape: tuple[int, ...], split_dim: int | None, groups: ProcessGroupManager) -> None:
        super().__init__()
        self.weight = tp_parameter(shape, split_dim, groups)

    def local(self) -> Tensor:
        return local(self.weight)


class ParallelLinear(nn.Module):
    """`features[r]` is what tp rank r computes with.

    Weights are always stored in even shards, so no copy counts twice in the gradient norm or a checkpoint. Where whole
    heads do not fall on those shards, as with fewer KV heads than ranks, the rows are exchanged before use.
    """

    split_dim: int

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool,
        groups: ProcessGroupManager,
        features: Sequence[range] | None = None,
    ) -> None:
        super().__init__()
        self.tp, self.shape = groups.tp, (outputs, inputs)
        self._stored = chunks(range(self.shape[self.split_dim]), self.tp.size)
        self._used = list(features or self._stored)
        self.weight: nn.Parameter | None = tp_parameter(self.shape, self.split_dim, groups)
        self.bias = tp_parameter((outputs,), 0 if self.split_dim == 0 else None, groups) if bias else None
        self.lora_A: Weight | None = None
        self.lora_B: Weight | None = None
        self.packed: Tensor

    def add_adapter(self, rank: int, scale: float, groups: ProcessGroupManager) -> None:
        """The matrix on the weight's split side is split with it; the other is whole on every tp rank."""
        self.lora_A = Weight((rank, self.shape[1]), 1 if self.split_dim == 1 else None, groups)
        self.lora_B = Weight((self.shape[0], rank), 0 if self.split_dim == 0 else None, groups)
        self._adapter_scale = scale

    def pack(self) -> None:
        """Replace the frozen weight with room for `packed_box` in 4 bits."""
        self.weight = None
        self.register_buffer("packed", nf4.empty(*map(len, self.packed_box)))

    @property
    def packed_box(self) -> tuple[range, range]:
        (outputs, inputs), used = self.shape, self._used[self.tp.rank]
        return (used, range(inputs)) if self.split_dim == 0 else (range(outputs), nf4.whole_blocks(used, inputs))

    def local(self) -> Linear:
        bias = None if self.bias is None else self._features(self.bias)
        if self.weight is None:
            linear = Linear(self.packed, bias, first_column=self.split_dim * self._used[self.tp.rank].start % nf4.BLOCK)
        else:
            linear = Linear(self._features(self.weight), bias)
        if self.lora_A is None or self.lora_B is None:
            return linear
        adapter_a, adapter_b = self._features(self.lora_A.weight), self._features(self.lora_B.weight)
        return linear._replace(adapter_a=adapter_a, adapter_b=adapter_b * self._adapter_scale)

    def _features(self, parameter: Tensor) -> Tensor:
        shard, dim = local(parameter), tp_split_dim(parameter)
        if dim is None or self._used == self._stored:
            return shard
        fetch = partial(regroup, have=self._stored, want=self._used, group=self.tp)
        give_back = partial(regroup, have=self._used, want=self._stored, group=self.tp)
        return differentiable(shard.movedim(dim, 0), fetch, give_back).movedim(0, dim)


class ColumnParallelLinear(ParallelLinear):
    """[tokens / tp, in] -> [tokens, out / tp]"""

    split_dim = 0

    def forward(self, x: Tensor) -> Tensor:
        return Arithmetic(self.tp).column(x, [self.local()])[0]


class RowParallelLinear(ParallelLinear):
    """[tokens, in / tp] -> [tokens / tp, out]"""

    split_dim = 1

    def forward(self, x: Tensor) -> Tensor:
        return Arithmetic(self.tp).row(x, self.local())


class RMSNorm(Weight):
    """Holds the scale; `Arithmetic.norm` applies it."""

    def __init__(self, size: int, groups: ProcessGroupManager) -> None:
        super().__init__((size,), None, groups)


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
        table = weight.float() if weight.requires_grad and torch.is_grad_enabled() else weight
        x = F.embedding(clamped, table, self._padding_row).to(weight.dtype)
        if self.tp.size == 1:
            return x
        x = torch.where((rows == clamped)[:, None], x, 0)
        return differentiable(x, lambda x: reduce_scatter(x, self.tp).wait(), lambda x: all_gather(x, self.tp).wait())
