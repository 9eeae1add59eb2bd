"""OLMo 2: each sublayer's output is normalised, not its input, and the QK norms span all heads."""

from ..architecture import Architecture
from ..settings import register
from ..spec import Layer, Norms


@register("olmo2")
class Olmo2(Architecture):
    def layer(self, index: int) -> Layer:
        return Layer(
            mixer=self.attention(index, qk_norm=self.norm, qk_norm_spans_heads=True),
            ffn=self.mlp(),
            norm=self.norm,
            mixer_norms=Norms(after="post_attention_layernorm"),
            ffn_norms=Norms(after="post_feedforward_layernorm"),
        )

    hf_defaults = {"vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    hf_defaults |= {"num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    hf_defaults |= {"attention_bias": False, "pad_token_id": 1, "eos_token_id": 50279}
