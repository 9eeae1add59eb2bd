"""Llama, and Mistral, which is a Llama with a sliding window."""

from typing import Any

from ..architecture import Architecture
from ..hf_fields import check_whole_heads
from ..settings import register

_SHARED = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_SHARED |= {"bos_token_id": 1, "eos_token_id": 2}


@register("llama")
class Llama(Architecture):
    hf_defaults = _SHARED | {"intermediate_size": 11008, "max_position_embeddings": 2048}
    hf_defaults |= {"attention_bias": False, "mlp_bias": False}

    def to_hf(self) -> dict[str, Any]:
        config = check_whole_heads(super().to_hf())
        return config | {"initializer_range": min(self.initializer_range, 1.0)}  # Transformers loads no larger one.


@register("mistral")
class Mistral(Architecture):
    hf_defaults = _SHARED | {"intermediate_size": 14336, "num_key_value_heads": 8}
    hf_defaults |= {"sliding_window": 4096, "layer_types": None}

    def to_hf(self) -> dict[str, Any]:
        config = super().to_hf()
        if len(set(config["layer_types"])) > 1:
            return config | {"architectures": ["MinistralForCausalLM"], "model_type": "ministral"}
        del config["layer_types"]  # With it, Transformers would load a Ministral.
        return config | {"sliding_window": self.window(0)}
