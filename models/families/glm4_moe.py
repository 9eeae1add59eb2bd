"""GLM-4-MoE: DeepSeek's experts, with grouped attention that rotates half of each head."""

from ..settings import register
from ..spec import Layer
from .partial_rotary import PartialRotary
from .sigmoid_routed import SigmoidRouted


@register("glm4_moe")
class Glm4Moe(PartialRotary, SigmoidRouted):
    use_qk_norm: bool = False
    """`glm4_moe`: normalise each head of Q and K."""

    def layer(self, index: int) -> Layer:
        attention = self.attention(index, output_bias=False, qk_norm=self.norm if self.use_qk_norm else None)
        return Layer(mixer=attention, ffn=self.ffn(index), norm=self.norm)

    hf_defaults = {"vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46}
    hf_defaults |= {"num_attention_heads": 96, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "attention_bias": False}
