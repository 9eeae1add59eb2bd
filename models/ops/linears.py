"""Megatron's column- and row-parallel linears, as functions of plain tensors.

So several linears can share one matmul, and compiled code sees no modules.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.manager import Group
from .fp8_matmuls import fp8_matmul
from .matmuls import column_matmul, row_matmul, sum_over_ranks
from .norms import rms_norm

ACTIVATIONS = {"silu": F.silu, "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh")}


class Linear(NamedTuple):
    """It computes `x Wᵀ + x Aᵀ Bᵀ + bias`. A tree of gradients has this shape too, with None for what is frozen."""

    weight: Any  # It is dense, or packed as in `nf4`.
    bias: Tensor | None
    adapter_a: Tensor | None = None
    adapter_b: Tensor | None = None
    first_column: int = 0  # A packed weight starts at a whole block, and so may have columns before this one.
    has_main_grad: bool = False

    def outputs(self, span: slice) -> "Linear":
        weight, bias, adapter_b = (x if x is None else x[span] for x in (self.weight, self.bias, self.adapter_b))
        return self._replace(weight=weight, bias=bias, adapter_b=adapter_b)


@dataclass(frozen=True)
class Ops:
    """What a sublayer computes with, on this rank's back ends. It is plain data, so that compiled code can hold it."""

    tp: Group = Group()
    fp8: str = "off"
    norm_backend: str = "torch"
    skipped: Literal["column", "row"] | None = None  # These matmuls give zeros, since only their gradients are wanted.

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight, eps, self.norm_backend)

    def activation(self, x: Tensor, name: str) -> Tensor:
        return ACTIVATIONS[name](x)

    def column(self, x: Tensor, *linears: Linear) -> list[Tensor]:
        """Maps [tokens / tp, in] to [tokens, out / tp] for each linear, with one gather and one matmul."""
        tp, weights = (self.tp.size, self.tp.rank, self.tp.name), [linear.weight for linear in linears]
        skip = self.skipped == "column"
        to_main_grad = x.requires_grad and all(linear.has_main_grad for linear in linears)
        if self.fp8 == "off":
            joined = column_matmul(x, weights, *tp, to_main_grad, skip)
        else:
            joined = fp8_matmul(x, weights, 0, True, self.tp, self.fp8, to_main_grad, skip)
        outputs = []
        for y, linear in zip(joined.split([len(weight) for weight in weights], dim=1), linears, strict=True):
            if linear.adapter_a is not None:
                y = y + column_matmul(x @ linear.adapter_a.T, [linear.adapter_b], *tp, False, skip)
            outputs.append(y if linear.bias is None else y + linear.bias)
        return outputs

    def row(self, x: Tensor, linear: Linear) -> Tensor:
        """Maps [tokens, in / tp] to [tokens / tp, out]."""
        tp, to_main_grad = (self.tp.size, self.tp.rank, self.tp.name), x.requires_grad and linear.has_main_grad
        skip = self.skipped == "row"
        if self.fp8 == "off":
            y = row_matmul(x, linear.weight, linear.first_column, *tp, to_main_grad, skip)
        else:
            y = fp8_matmul(x, [linear.weight], linear.first_column, False, self.tp, self.fp8, to_main_grad, skip)
        if linear.adapter_b is not None:
            y = y + row_matmul(x, linear.adapter_a, 0, *tp, False, False) @ linear.adapter_b.T
        return y if linear.bias is None else y + linear.bias

    def sum_over_tp(self, x: Tensor) -> Tensor:
        """Completes a sum over features that tp has split."""
        return x if self.tp.size == 1 else sum_over_ranks(x, self.tp.size, self.tp.rank, self.tp.name)

    def own_tokens(self, x: Tensor) -> Tensor:
        """Maps [tokens, ...] to [tokens / tp, ...], for a tensor that is equal on all tp ranks."""
        return x.chunk(self.tp.size)[self.tp.rank]
