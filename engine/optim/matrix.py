"""The interface of optimizers that need whole matrices. `owners.py` brings each of them to one rank."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ...models.spec import Param, Shape
from .adamw import AdamW
from .interface import Step

if TYPE_CHECKING:
    from torch import Tensor


class Matrices(NamedTuple):
    """The matrices that lie one below another in a plain weight, or in one expert of a weight."""

    number: int
    rows: int
    columns: int

    @classmethod
    def of(cls, param: Param) -> Matrices:
        return cls(param.matrices, param.shape[-2] // param.matrices, param.shape[-1])

    @property
    def values(self) -> int:
        return math.prod(self)

    @property
    def short(self) -> int:
        return min(self.rows, self.columns)

    @property
    def long(self) -> int:
        return max(self.rows, self.columns)


def expert_count(param: Param) -> int:
    """Counts a weight's experts. A plain weight counts as one."""
    return 1 if param.expert_dim is None else param.shape[0]


class MatrixOptimizer(AdamW):
    """It takes the blocks' matrices, and leaves embeddings, routers, convolutions and vectors to AdamW."""

    in_fp32: ClassVar[bool]  # If not, matrices travel and are worked on in the run's dtype.
    shard_keys: ClassVar[tuple[str, ...]] = ()  # This state has the shape of the weight, and is sharded with it.

    def takes(self, param: Param) -> bool:
        return param.role in ("linear", "matrix") and len(param.shape) == 2 + (param.expert_dim is not None)

    def state_shapes(self, param: Param) -> dict[str, Shape]:
        if not self.takes(param):
            return super().state_shapes(param)
        count, whole = expert_count(param) * param.matrices, self.owners_state(Matrices.of(param))
        return self.sharded_state(param) | {key: (count, *shape) for key, shape in whole.items()}

    def sharded_state(self, param: Param) -> dict[str, Shape]:
        return dict.fromkeys(self.shard_keys, param.shape) if self.takes(param) else super().state_shapes(param)

    def owners_state(self, matrices: Matrices) -> dict[str, Shape]:
        """Returns the state of one matrix that only its owner holds."""
        return {}

    def on_shard(self, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Returns what a rank sends to the owner, from its part of the clipped gradient and of the sharded state."""
        return grad

    @abstractmethod
    def on_whole(self, batch: Tensor, state: dict[str, Tensor], step: Step) -> Tensor:
        """Maps [matrices, rows, columns], which it may overwrite, to the directions in which the weights fall."""

    @abstractmethod
    def step_size(self, matrices: Matrices) -> float:
        """Returns what multiplies a direction, besides the rate."""

    @abstractmethod
    def flops(self, matrices: Matrices) -> float:
        """Counts the matmuls of `on_whole` in a usual step."""

    @abstractmethod
    def working_values(self, matrices: Matrices) -> float:
        """Counts the most values that `on_whole` holds besides its input."""
