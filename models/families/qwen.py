"""Qwen2, which has biases on Q, K and V, and Qwen3, which normalises each head of Q and K."""

import reprlib
from typing import Any

from ..architecture import Architecture
from ..hf_fields import SLIDING, layer_types
from ..settings import register
from ..spec import Layer


class _Qwen(Architecture):
    hf_defaults = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32}
    hf_defaults |= {"num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768}
    hf_defaults |= {"sliding_window": 4096, "layer_types": None}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        fields, first = super().from_hf(given), given.get("max_window_layers", 28)
        if not given.get("use_sliding_window") or fields["sliding_window"] is None:
            return fields | {"sliding_window": None}
        if fields["layer_types"] is None and not isinstance(first, int):
            raise ValueError(f"max_window_layers={reprlib.repr(first)} must be a whole number")
        return fields | {"layer_types": layer_types(fields, lambda index: index >= first)}

    def to_hf(self) -> dict[str, Any]:
        config = super().to_hf()
        first = [*config["layer_types"], SLIDING].index(SLIDING)
        return config | {"use_sliding_window": first < self.num_hidden_layers, "max_window_layers": first}


@register("qwen2")
class Qwen2(_Qwen):
    def layer(self, index: int) -> Layer:
        return Layer(mixer=self.attention(index, qkv_bias=True), ffn=self.mlp(), norm=self.norm)


@register("qwen3")
class Qwen3(_Qwen):
    hf_defaults = _Qwen.hf_defaults | {"head_dim": 128, "attention_bias": False}

    def layer(self, index: int) -> Layer:
        return Layer(mixer=self.attention(index, qk_norm=self.norm), ffn=self.mlp(), norm=self.norm)
