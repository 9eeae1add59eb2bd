"""DeepSeek-V3: latent attention, and sigmoid-routed experts."""

import math
from typing import Any, Self

from pydantic import model_validator

from ..mixers.latent import LatentAttention
from ..settings import Size, register
from ..spec import Layer
from .sigmoid_routed import ROUTING, SigmoidRouted


@register("deepseek_v3")
class DeepseekV3(SigmoidRouted):
    kv_lora_rank: Size = 512
    """`deepseek_v3`: the width of the latent from which keys and values are expanded."""
    q_lora_rank: Size | None = 1536
    """`deepseek_v3`: the width of the queries' latent. With null, queries are projected directly."""
    qk_nope_head_dim: Size = 128
    """`deepseek_v3`: the channels of a head of Q and K that are not rotated."""
    qk_rope_head_dim: Size = 64
    """`deepseek_v3`: the channels that are rotated. All heads share this part of the key."""
    v_head_dim: Size = 128
    """`deepseek_v3`: the width of a head of V."""
    rope_interleave: bool = True
    """`deepseek_v3`: the rotation pairs adjacent channels."""

    def layer(self, index: int) -> Layer:
        scaling, scale = self.rope_scaling, (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if scaling and scaling.mscale_all_dim:
            scale *= (1 + 0.1 * scaling.mscale_all_dim * math.log(scaling.factor)) ** 2
        attention = LatentAttention(
            num_heads=self.num_attention_heads,
            head_dim=self.v_head_dim,
            unrotated_dim=self.qk_nope_head_dim,
            kv_rank=self.kv_lora_rank,
            q_rank=self.q_lora_rank,
            rope=self.rope,
            interleaved=self.rope_interleave,
            scale=scale,
            window=self.window(index),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        return Layer(mixer=attention, ffn=self.ffn(index), norm=self.norm)

    @property
    def head_size(self) -> int:
        """As in Transformers, it is the part that is rotated."""
        return self.qk_rope_head_dim

    @model_validator(mode="after")
    def _has_no_heads_of_its_own(self) -> Self:
        if self.kv_heads != self.num_attention_heads:
            raise ValueError("latent attention expands a key for every head; set num_key_value_heads to null")
        if self.head_dim not in (None, self.qk_rope_head_dim):
            raise ValueError(
                "the heads of latent attention follow qk_nope_head_dim, qk_rope_head_dim and v_head_dim; "
                "set head_dim to null"
            )
        return self

    hf_defaults = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
    hf_defaults |= {"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096}
    hf_defaults |= {"attention_bias": False, "bos_token_id": 0, "eos_token_id": 1}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The published `auto_map` names code from before Transformers had the family. It is never run."""
        fields = super().from_hf(given | {"auto_map": None})
        return fields | {"head_dim": fields["qk_rope_head_dim"]}

    def to_hf(self) -> dict[str, Any]:
        """Servers that also run DeepSeek-V2 take its routing unless they are told otherwise."""
        return super().to_hf() | ROUTING
