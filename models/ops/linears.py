"""Megatron's column- and row-parallel linears, as functions of plain tensors.

So several linears can share one matmul, and compiled code sees no modules.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.manager import Group
from .fp8_matmuls import fp8_matmul
from .matmuls import column_matmul, dense, gather_tokens, row_matmul, sum_over_ranks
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
        return self._with_rows(lambda x: x[span])

    def of_each_head(self, width: int, span: slice) -> "Linear":
        """Returns some of the `width` outputs of every head. They are a copy, so autograd sums their gradient."""
        return self._with_rows(lambda x: x.unflatten(0, (-1, width))[:, span].flatten(0, 1))._replace(
            has_main_grad=False
        )

    def widened(self, inputs: int, dtype: torch.dtype) -> Tensor:
        """Returns one plain matrix that does all but the bias, on what `widen_input` gives."""
        weight = dense([self.weight], inputs, dtype)
        return weight if self.adapter_b is None else torch.cat([weight, self.adapter_b], dim=1)

    def widen_input(self, x: Tensor) -> Tensor:
        return x if self.adapter_a is None else torch.cat([x, x @ self.adapter_a.T], dim=1)

    def widened_inputs(self, inputs: int) -> int:
        return inputs if self.adapter_a is None else inputs + len(self.adapter_a)

    def _with_rows(self, cut: Callable[[Tensor], Tensor]) -> "Linear":
        weight, bias, adapter_b = (x if x is None else cut(x) for x in (self.weight, self.bias, self.adapter_b))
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

    def unsplit(self, x: Tensor, *linears: Linear) -> list[Tensor]:
        """Maps [tokens / tp, in] to [tokens / tp, out] for each linear, with no collective."""
        return replace(self, tp=Group()).column(x, *linears)

    def side_by_side(self, *parts: Tensor, width: int = 0) -> Tensor:
        """Joins tensors along their last axis, and fills that up to `width` with zeros."""
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        return F.pad(whole, (0, width - whole.shape[-1])) if width > whole.shape[-1] else whole

    def all_tokens(self, x: Tensor) -> Tensor:
        """Maps [tokens / tp, ...] to [tokens, ...]."""
        return x if self.tp.size == 1 else gather_tokens(x, self.tp.size, self.tp.rank, self.tp.name)

    def sum_over_tp(self, x: Tensor) -> Tensor:
        """Completes a sum over features that tp has split."""
        return x if self.tp.size == 1 else sum_over_ranks(x, self.tp.size, self.tp.rank, self.tp.name)

    def own_tokens(self, x: Tensor) -> Tensor:
        """Maps [tokens, ...] to [tokens / tp, ...], for a tensor that is equal on all tp ranks."""
        return x.chunk(self.tp.size)[self.tp.rank]
