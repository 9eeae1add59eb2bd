"""Gemma 3's text model: a norm on both sides of each sublayer, and five layers in six that slide."""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from ..hf_fields import check_whole_heads
from ..settings import register
from ..spec import Layer, Norm, Norms
from .local_global import LocalGlobal


@register("gemma3_text")
class Gemma3(LocalGlobal):
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    query_pre_attn_scalar: PositiveInt | None = None
    """`gemma3_text`: attention's scores are divided by the root of this. Default: `head_dim`."""
    final_logit_softcapping: PositiveFloat | None = None
    """`gemma3_text`: a logit x becomes `cap × tanh(x / cap)`."""

    def layer(self, index: int) -> Layer:
        scale = (self.query_pre_attn_scalar or self.head_size) ** -0.5
        return Layer(
            mixer=self.attention(index, qk_norm=self.norm, scale=scale),
            ffn=self.mlp(),
            norm=self.norm,
            mixer_norms=Norms("input_layernorm", "post_attention_layernorm"),
            ffn_norms=Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        )

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, unit_offset=True)

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5

    @property
    def logit_softcap(self) -> float | None:
        return self.final_logit_softcapping

    hf_multimodal, hf_vision = "gemma3", ("vision_tower", "multi_modal_projector")
    hf_defaults = {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    hf_defaults |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    hf_defaults |= {"rope_theta": 1e6, "sliding_window": 4096, "layer_types": None, "attention_bias": False}
    hf_defaults |= {"tie_word_embeddings": True, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        activation = given.get("hidden_activation", "gelu_pytorch_tanh")
        # Transformers reads `attn_logit_softcapping` and computes without it.
        return super().from_hf(given | {"hidden_act": activation, "attn_logit_softcapping": None})

    def to_hf(self) -> dict[str, Any]:
        config = check_whole_heads(super().to_hf())
        scalar = self.query_pre_attn_scalar or self.head_size
        return config | {"hidden_activation": self.hidden_act, "query_pre_attn_scalar": scalar}
