"""Softmax attention whose output passes through a sigmoid gate, as in Qwen's hybrids."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..spec import Param, Weights, column
from .softmax import SoftmaxAttention

if TYPE_CHECKING:
    from torch import Tensor

    from ..ops.linears import Ops


@dataclass(frozen=True, kw_only=True)
class GatedAttention(SoftmaxAttention):
    """Each head's rows of `q_proj` give its query and then its gate."""

    def params(self, hidden_size: int) -> dict[str, Param]:
        both = column("q_proj", hidden_size, 2 * self.num_heads * self.head_dim, self.qkv_bias, heads="query")
        return super().params(hidden_size) | both

    def project(self, x: Tensor, weights: Weights, ops: Ops) -> list[Tensor]:
        query = weights["q_proj"].of_each_head(2 * self.head_dim, slice(self.head_dim))
        return super().project(x, weights | {"q_proj": query}, ops)

    def gate_by_input(self, mixed: Tensor, x: Tensor, weights: Weights, ops: Ops) -> Tensor:
        [gate] = ops.column(x, weights["q_proj"].of_each_head(2 * self.head_dim, slice(self.head_dim, None)))
        return mixed * gate.view(mixed.shape).sigmoid()

    @property
    def gate_linears(self) -> dict[str, float]:
        return {"q_proj": 1 / 2}

    @property
    def uses_linears_plainly(self) -> bool:
        return type(self) is GatedAttention
