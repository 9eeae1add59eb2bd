"""Qwen3-MoE: Qwen3's attention, and softmax-routed experts in all or some of the layers."""

from typing import Any

from ..settings import register
from ..spec import Layer
from .qwen_routed import Qwen3Routed


@register("qwen3_moe")
class Qwen3Moe(Qwen3Routed):
    def layer(self, index: int) -> Layer:
        return Layer(mixer=self.attention(index, qk_norm=self.norm), ffn=self.ffn(index), norm=self.norm)

    hf_defaults = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
    hf_defaults |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768}
    hf_defaults |= {"attention_bias": False, "sliding_window": 4096, "norm_topk_prob": False}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        fields = super().from_hf(given)
        return fields if given.get("use_sliding_window") else fields | {"sliding_window": None}

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {"sliding_window": self.window(0), "use_sliding_window": bool(self.window(0))}
