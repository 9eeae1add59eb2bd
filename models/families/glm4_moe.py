"""GLM-4-MoE: DeepSeek's experts, with grouped attention that rotates half of each head."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ..mixture import ExpertCount
from ..settings import Size, register
from ..spec import Layer
from .partial_rotary import PartialRotary
from .sigmoid_routed import SigmoidRouted


@register("glm4_moe")
class Glm4Moe(PartialRotary, SigmoidRouted):
    use_qk_norm: bool = False
    """`glm4_moe`: normalise each head of Q and K."""
    n_routed_experts: ExpertCount = 128
    moe_intermediate_size: Size = 1408
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    first_k_dense_replace: NonNegativeInt = 1

    def layer(self, index: int) -> Layer:
        attention = self.attention(index, output_bias=False, qk_norm=self.norm if self.use_qk_norm else None)
        return Layer(mixer=attention, ffn=self.ffn(index), norm=self.norm)

    hf_defaults = {"vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46}
    hf_defaults |= {"num_attention_heads": 96, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "attention_bias": False}
