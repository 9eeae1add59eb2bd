"""AdamW."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from ...models.settings import register
from ...models.spec import Param, Shape
from .interface import Optimizer, Shard, Step

Beta = Annotated[float, Field(ge=0, lt=1)]


@register("adamw")
class AdamW(Optimizer):
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The decay of AdamW's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of AdamW's second moment."""

    def state_shapes(self, param: Param) -> dict[str, Shape]:
        return {"exp_avg": param.shape, "exp_avg_sq": param.shape}

    @property
    def uses_adamw(self) -> bool:
        return type(self).update is Optimizer.update  # A subclass may have a rule of its own.

    def update_all(self, shards: list[Shard], step: Step) -> None:
        if not self.uses_adamw:
            return super().update_all(shards, step)
        from .fused_adamw import KERNELS  # Checking a config needs no torch.

        by_decay: dict[float, list[Shard]] = {}
        for shard in shards:
            if shard.grad.numel():
                by_decay.setdefault(shard.decay, []).append(shard)
        for decay, group in by_decay.items():
            KERNELS[step.backend](group, step, self.betas, self.eps, decay)
