"""A mixture of experts. The package `experts` runs it across the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from ...parallel_state.errors import Refusal
from ..spec import ZEROS, FeedForward, Init, ModelSpec, Param, Weights, prefixed
from .dense import GatedMlp

if TYPE_CHECKING:
    from torch import Tensor

    from ..ops.linears import Ops

MOST_EXPERTS = 4096
# These are its weights' names, as Transformers has them in memory.
BIAS, SHARED_GATE = "gate.e_score_correction_bias", "shared_expert_gate"
GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation, (up + 1) × gate × sigmoid(alpha × gate). The gate's and up's channels alternate."""

    alpha: float
    limit: float  # The gate is capped at it, and up is kept within ± it.


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """Each token goes through the `top_k` of `count` gated MLPs that its router picks, and through any shared one."""

    count: int
    top_k: int
    width: int
    activation: str | ClampedSwiglu = "silu"
    linear_biases: bool = False  # The router and each expert's two linears have biases that learn.
    router_name: str = "gate"
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalises: bool = True  # A token's `top_k` scores are divided by their sum.
    scale: float = 1  # It then multiplies them.
    has_bias: bool = False  # A bias is added to the scores for picking, and for nothing else.
    groups: int = 1  # A token picks from the `top_groups` whose two best experts score highest.
    top_groups: int = 1
    shared: GatedMlp | None = None
    shared_name: str = "shared_experts"
    gates_shared: bool = False  # The shared expert's result is scaled by a sigmoid of the token.

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self).forward is not Experts.forward or self.losses:
            raise Refusal(f"Ithaca computes Experts itself, so derive {type(self).__name__} from FeedForward.")

    def params(self, hidden_size: int) -> dict[str, Param]:
        linear = Param((), role="linear", expert_dim=0)
        matrices = 1 if isinstance(self.activation, ClampedSwiglu) else 2
        params = {
            GATE_UP: linear._replace(shape=(self.count, 2 * self.width, hidden_size), matrices=matrices),
            DOWN: linear._replace(shape=(self.count, hidden_size, self.width), init=Init(depth_scaled=True)),
            f"{self.router_name}.weight": Param((self.count, hidden_size), role="router"),
        }
        if self.has_bias:
            params[BIAS] = Param((self.count,), ZEROS, "buffer")
        if self.linear_biases:
            params |= {f"{name}_bias": Param(params[name].shape[:2], ZEROS, expert_dim=0) for name in (GATE_UP, DOWN)}
            params[f"{self.router_name}.bias"] = Param((self.count,), ZEROS)
        if self.gates_shared:
            params[f"{SHARED_GATE}.weight"] = Param((1, hidden_size), role="router")
        return params | (prefixed(self.shared_name, self.shared.params(hidden_size)) if self.shared else {})

    def forward(self, x: Tensor, weights: Weights, ops: Ops) -> Tensor:
        """Returns the shared expert's part, which needs no routing."""
        assert self.shared is not None
        own = {name: weights[f"{self.shared_name}.{name}"] for name in ("gate_proj", "up_proj", "down_proj")}
        y = self.shared.forward(x, own, ops)
        return y * (x @ weights[SHARED_GATE].T).sigmoid() if self.gates_shared else y

    @property
    def ends_in_matmul(self) -> bool:
        return self.shared is None or (self.shared.ends_in_matmul and not self.gates_shared)

    @property
    def uses_linears_plainly(self) -> bool:
        return self.shared is None or self.shared.uses_linears_plainly


class Balance(NamedTuple):
    """The resolved `moe` section of the config, which documents each field."""

    aux_loss: float = 0
    aux_scope: Literal["sequence", "step"] = "sequence"
    bias_rate: float = 0
    z_loss: float = 0

    @property
    def losses(self) -> list[str]:
        """Names the routers' losses that are on, as the metrics do."""
        return ["loss/balance"] * bool(self.aux_loss) + ["loss/router_z"] * bool(self.z_loss)


@lru_cache(maxsize=32)
def experts_in(spec: ModelSpec) -> dict[int, Experts]:
    """Returns a model's experts by layer."""
    return {index: layer.ffn for index, layer in enumerate(spec.layers) if isinstance(layer.ffn, Experts)}
