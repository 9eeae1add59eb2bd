"""What Qwen's families with experts share."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from ..ffn.experts import Experts
from ..mixture import ExpertCount, SoftmaxRouted, renamed
from ..settings import Size
from ..spec import FeedForward


class QwenRouted(SoftmaxRouted):
    """Its defaults are Qwen3-MoE's."""

    num_experts: ExpertCount = 128
    """Qwen's families: the experts in a layer."""
    moe_intermediate_size: Size = 768
    """Most families with experts: the width of an expert. `intermediate_size` is that of the dense layers."""

    def experts(self) -> Experts:
        return self.routed(self.num_experts, self.moe_intermediate_size)

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        return super().from_hf(renamed(given, "num_local_experts", "num_experts"))


class Qwen3Routed(QwenRouted):
    """Qwen3-MoE and Qwen3-Next may also have dense layers, and leave their routing weights as they are."""

    norm_topk_prob: bool = True
    """Most families with experts: divide the weights of a token's experts by their sum."""
    decoder_sparse_step: PositiveInt = 1
    """`qwen3_moe`, `qwen3_next`: one layer in this many has experts."""
    mlp_only_layers: list[NonNegativeInt] = []
    """`qwen3_moe`, `qwen3_next`: these layers are dense too, counted from 0."""

    def ffn(self, index: int) -> FeedForward:
        is_dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
        return self.mlp() if is_dense else self.experts()

    def experts(self) -> Experts:
        return replace(super().experts(), normalises=self.norm_topk_prob)

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        return super().from_hf(given | {"mlp_only_layers": given.get("mlp_only_layers") or []})
