"""What DeepSeek-V3 and GLM-4-MoE share: dense first layers, then sigmoid-routed experts beside a shared one."""

from typing import Any, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ..ffn.dense import GatedMlp
from ..ffn.experts import Balance, Experts
from ..mixture import ExpertCount, Mixture, renamed
from ..settings import Size

ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # These are DeepSeek's words for its own.


class SigmoidRouted(Mixture):
    """Its defaults are DeepSeek-V3's."""

    n_routed_experts: ExpertCount = 256
    """`deepseek_v3`, `glm4_moe`: the routed experts in a layer."""
    n_shared_experts: ExpertCount = 1
    """`deepseek_v3`, `glm4_moe`: the width of the shared expert, in multiples of a routed one's."""
    moe_intermediate_size: Size = 2048
    """Most families with experts: the width of an expert. `intermediate_size` is that of the dense layers."""
    norm_topk_prob: bool = True
    """Most families with experts: divide the weights of a token's experts by their sum."""
    routed_scaling_factor: PositiveFloat = 2.5
    """`deepseek_v3`, `glm4_moe`: multiplies the routing weights."""
    n_group: PositiveInt = 8
    """`deepseek_v3`, `glm4_moe`: the experts form this many groups."""
    topk_group: PositiveInt = 4
    """`deepseek_v3`, `glm4_moe`: a token picks its experts from this many groups."""
    first_k_dense_replace: NonNegativeInt = 3
    """`deepseek_v3`, `glm4_moe`: this many first layers are dense."""

    def ffn(self, index: int) -> GatedMlp | Experts:
        return self.mlp() if index < self.first_k_dense_replace else self.experts()

    def experts(self) -> Experts:
        return self.routed(
            self.n_routed_experts,
            self.moe_intermediate_size,
            scoring="sigmoid",
            normalises=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            has_bias=True,
            groups=self.n_group,
            top_groups=self.topk_group,
            shared=GatedMlp(width=self.n_shared_experts * self.moe_intermediate_size, activation=self.hidden_act),
        )

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        size, rest = divmod(self.n_routed_experts, self.n_group)
        if rest or size < 2:
            raise ValueError(
                f"n_group={self.n_group} must divide n_routed_experts={self.n_routed_experts} into groups of 2 or more"
            )
        if not self.num_experts_per_tok <= self.topk_group * size <= self.n_routed_experts:
            raise ValueError(
                f"topk_group={self.topk_group} must be at most n_group={self.n_group}, and its groups of {size} must "
                f"hold num_experts_per_tok={self.num_experts_per_tok}"
            )
        return self

    default_balance = Balance(aux_loss=0.0001, bias_rate=0.001)
    hf_untrained = {r"model\.layers\.\d+\.(?=eh_proj\.)": "multi-token prediction: enorm, hnorm, eh_proj and a block"}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = renamed(given, "num_local_experts", "n_routed_experts")
        return super().from_hf(
            {other: value for other, value in given.items() if (other, value) not in ROUTING.items()}
        )

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {"num_nextn_predict_layers": 0}
