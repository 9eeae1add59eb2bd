"""The gated MLP."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..spec import FeedForward, Param, Weights, column, row

if TYPE_CHECKING:
    from torch import Tensor

    from ..ops.linears import Ops


@dataclass(frozen=True, kw_only=True)
class GatedMlp(FeedForward):
    width: int
    activation: str = "silu"
    bias: bool = False

    def params(self, hidden_size: int) -> dict[str, Param]:
        return (
            column("gate_proj", hidden_size, self.width, self.bias)
            | column("up_proj", hidden_size, self.width, self.bias)
            | row("down_proj", self.width, hidden_size, self.bias)
        )

    def forward(self, x: Tensor, weights: Weights, ops: Ops) -> Tensor:
        gate, up = ops.column(x, weights["gate_proj"], weights["up_proj"])
        return ops.row(ops.activation(gate, self.activation) * up, weights["down_proj"])

    @property
    def ends_in_matmul(self) -> bool:
        return type(self) is GatedMlp  # A subclass may go on to use the result.

    @property
    def uses_linears_plainly(self) -> bool:
        return type(self) is GatedMlp
