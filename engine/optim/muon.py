"""Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field, NonNegativeFloat

from ...models.adapters import Adapters
from ...models.settings import register
from ...models.spec import ModelSpec
from .adamw import Beta
from .interface import Step
from .matrix import Matrices, MatrixOptimizer

if TYPE_CHECKING:
    from torch import Tensor

# These are the values of `torch.optim.Muon`.
COEFFICIENTS, LEAST_NORM = (3.4445, -4.775, 2.0315), 1e-7
ADAMW_RMS = 0.2  # An update gets about the size of AdamW's, so that one rate and one decay serve both.
QK_CLIP = 100


@register("muon")
class Muon(MatrixOptimizer):
    in_fp32, shard_keys = False, ("momentum",)

    momentum: Beta = 0.95
    """`muon`: the decay of the momentum."""
    nesterov: bool = True
    """`muon`: use Nesterov momentum."""
    ns_steps: int = Field(default=5, ge=1, le=99)
    """`muon`: Newton-Schulz iterations."""
    qk_clip: NonNegativeFloat | Literal["auto"] = "auto"
    """`muon`: the limit of QK-clip; 0 is off. `auto` is 100 from scratch, unless the model has QK norms."""

    def on_shard(self, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
        momentum = state["momentum"].lerp_(grad, 1 - self.momentum)
        return grad.lerp(momentum, self.momentum) if self.nesterov else momentum

    def on_whole(self, batch: Tensor, state: dict[str, Tensor], step: Step) -> Tensor:
        import torch  # Checking a config needs none.

        (a, b, c), is_tall = COEFFICIENTS, batch.shape[1] > batch.shape[2]
        # By rows first: in one sum over millions of elements, the small ones get lost.
        norms = batch.norm(dim=2, keepdim=True, dtype=torch.float32).norm(dim=1, keepdim=True)
        x = batch.div_(norms.clamp(min=LEAST_NORM))
        for _ in range(self.ns_steps):  # A tall matrix is multiplied from the right, which saves transposing it.
            gram = x.mT @ x if is_tall else x @ x.mT
            gram = gram.baddbmm(gram, gram, beta=b, alpha=c)
            x = x.baddbmm(x, gram, beta=a) if is_tall else x.baddbmm(gram, x, beta=a)
        return x

    def step_size(self, matrices: Matrices) -> float:
        return ADAMW_RMS * math.sqrt(matrices.long)

    def flops(self, matrices: Matrices) -> float:
        return matrices.number * self.ns_steps * matrices.short**2 * (4 * matrices.long + 2 * matrices.short)

    def working_values(self, matrices: Matrices) -> float:
        return 2 * (matrices.values + matrices.number * matrices.short**2)

    def logit_limit(self, spec: ModelSpec, adapters: Adapters | None, from_scratch: bool = True) -> float:
        """A model that was trained without a clip may rely on far larger logits."""
        if adapters or not any(layer.mixer.logit_rows for layer in spec.kinds):
            return 0
        return QK_CLIP * from_scratch if self.qk_clip == "auto" else self.qk_clip

    def problems(self, spec: ModelSpec, adapters: Adapters | None, seq_len: int) -> Iterator[tuple[str, str]]:
        yield from super().problems(spec, adapters, seq_len)
        if self.qk_clip in ("auto", 0):
            return
        asked, limit, even = f"optimizer.qk_clip={self.qk_clip:g}", self.logit_limit(spec, adapters), math.log(seq_len)
        if not limit:
            cause = "Q and K are frozen" if adapters else "this model's attention has QK norms, or is a plugin's"
            yield "qk_clip", f"{asked} has no effect, since {cause}; remove it"
        elif limit <= even:
            yield "qk_clip", f"{asked} would shrink Q and K to nothing, as even attention has {even:.1f}; raise it"
