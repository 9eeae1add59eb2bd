"""GLM-4-MoE: dense first layers, then sigmoid-routed experts beside a shared one, and half of each head rotated."""

from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ..ffn.dense import GatedMlp
from ..ffn.experts import Balance, Experts
from ..mixture import ExpertCount, Mixture, renamed
from ..rope import Rope
from ..settings import Size, register
from ..spec import Layer


@register("glm4_moe")
class Glm4Moe(Mixture):
    n_routed_experts: ExpertCount = 128
    """`glm4_moe`: the routed experts in a layer."""
    n_shared_experts: ExpertCount = 1
    """`glm4_moe`: every token also goes through one MLP as wide as this many experts."""
    moe_intermediate_size: Size = 1408
    """`qwen3_moe`, `glm4_moe`: the width of an expert. `intermediate_size` is that of the dense layers."""
    norm_topk_prob: bool = True
    """`qwen3_moe`, `glm4_moe`: divide the weights of a token's experts by their sum."""
    routed_scaling_factor: PositiveFloat = 1.0
    """`glm4_moe`: multiplies those weights."""
    n_group: PositiveInt = 1
    """`glm4_moe`: the experts form this many groups."""
    topk_group: PositiveInt = 1
    """`glm4_moe`: a token picks its experts from this many groups."""
    first_k_dense_replace: NonNegativeInt = 1
    """`glm4_moe`: this many first layers are dense."""
    use_qk_norm: bool = False
    """`glm4_moe`: normalise each head of Q and K."""
    partial_rotary_factor: float = Field(default=0.5, gt=0, le=1)
    """`glm4_moe`: this share of each head is rotated."""

    def layer(self, index: int) -> Layer:
        attention = self.attention(index, output_bias=False, qk_norm=self.norm if self.use_qk_norm else None)
        ffn = self.mlp() if index < self.first_k_dense_replace else self.experts()
        return Layer(mixer=attention, ffn=ffn, norm=self.norm)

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

    @property
    def rope(self) -> Rope:
        return super().rope._replace(size=int(self.head_size * self.partial_rotary_factor))

    @model_validator(mode="after")
    def _groups_and_rotation_fit(self) -> Self:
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
        if (rotated := self.rope.size) % 2 or not rotated:
            raise ValueError(
                f"partial_rotary_factor={self.partial_rotary_factor} rotates {rotated} of a head's {self.head_size} "
                "dimensions, which must be a positive even number"
            )
        return self

    default_balance = Balance(aux_loss=0.0001, bias_rate=0.001)
    hf_defaults = {"vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46}
    hf_defaults |= {"num_attention_heads": 96, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "attention_bias": False}
    hf_untrained = {"eh_proj.weight": "multi-token prediction: enorm, hnorm, eh_proj and a block"}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        given, key = dict(renamed(given, "num_local_experts", "n_routed_experts")), "partial_rotary_factor"
        name = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
        if isinstance(rope := given.get(name), dict) and key in rope:  # As in Transformers, its value in there wins.
            given |= {key: rope[key], name: {other: value for other, value in rope.items() if other != key}}
        if key in given and given[key] is None:  # Transformers takes its default only if the key is absent.
            given[key] = 1.0
        routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # These are DeepSeek's words for its own.
        return super().from_hf(
            {other: value for other, value in given.items() if (other, value) not in routing.items()}
        )

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {"num_nextn_predict_layers": 0}
