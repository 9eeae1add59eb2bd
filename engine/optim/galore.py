"""GaLore: AdamW on a projection of each matrix's gradient, so that the moments are small."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt

from ...models.adapters import Adapters
from ...models.settings import register
from ...models.spec import ModelSpec, Param, Shape
from .interface import Step
from .matrix import Matrices, MatrixOptimizer

if TYPE_CHECKING:
    from torch import Tensor


@register("galore")
class GaLore(MatrixOptimizer):
    in_fp32 = True

    rank: PositiveInt | Literal["auto"] = "auto"
    """`galore`: the rank of the gradient's projection. `auto` is a quarter of a matrix's shorter side."""
    update_proj_gap: PositiveInt = 200
    """`galore`: steps between updates of the projection."""
    scale: PositiveFloat = 1
    """`galore`: multiplies the updates of the projected matrices."""

    def rank_of(self, matrices: Matrices) -> int:
        return max(1, matrices.short // 4) if self.rank == "auto" else self.rank

    def takes(self, param: Param) -> bool:
        """A matrix whose state would not shrink is left to AdamW."""
        if not super().takes(param):
            return False
        matrices = Matrices.of(param)
        projected = sum(map(math.prod, self.owners_state(matrices).values()))
        return projected < 2 * matrices.rows * matrices.columns

    def owners_state(self, matrices: Matrices) -> dict[str, Shape]:
        moment = self.rank_of(matrices), matrices.long
        return {"basis": (matrices.short, moment[0]), "projected_avg": moment, "projected_avg_sq": moment}

    def on_whole(self, batch: Tensor, state: dict[str, Tensor], step: Step) -> Tensor:
        from .subspace import renew_basis  # Checking a config needs no torch.

        (beta1, beta2), is_tall = self.betas, batch.shape[1] >= batch.shape[2]
        grads, basis = batch.mT if is_tall else batch, state["basis"]
        spanned = renew_basis(basis, grads) if (step.number - 1) % self.update_proj_gap == 0 else None
        projected = basis.mT @ grads
        if spanned is not None:  # In the other directions there is only rounding, which AdamW would magnify.
            projected.mul_(spanned[:, :, None])
        mean = state["projected_avg"].lerp_(projected, 1 - beta1)
        squares = state["projected_avg_sq"].lerp_(projected.square_(), 1 - beta2)
        roots = projected.copy_(squares).div_(1 - beta2**step.number).sqrt_().add_(self.eps)
        direction = roots.mul_(1 - beta1**step.number).reciprocal_().mul_(mean)
        return batch.baddbmm_(direction.mT, basis.mT, beta=0) if is_tall else batch.baddbmm_(basis, direction, beta=0)

    def step_size(self, matrices: Matrices) -> float:
        return self.scale

    def flops(self, matrices: Matrices) -> float:
        return 4 * matrices.values * self.rank_of(matrices)

    def working_values(self, matrices: Matrices) -> float:
        """Choosing the directions takes the most: the gradient, and four matrices of its shorter side, in float64."""
        grams = matrices.number * matrices.short**2
        return 2 * max(matrices.values + grams, 4 * grams)

    def problems(self, spec: ModelSpec, adapters: Adapters | None, seq_len: int) -> Iterator[tuple[str, str]]:
        yield from super().problems(spec, adapters, seq_len)
        if adapters:
            yield "name", "optimizer.name=galore is for training whole matrices; set lora.rank=0, or choose adamw"
        elif not any(self.takes(param) for layer in spec.kinds for param in layer.params(spec.hidden_size).values()):
            yield "rank", f"optimizer.rank={self.rank} would shrink the state of none of the matrices; lower it"
