"""gpt-oss: attention with sinks, of which every other layer slides, and experts with biases and a clamped SwiGLU."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat

from ..ffn.experts import DOWN, GATE_UP, ClampedSwiglu, Experts
from ..hf_tensors import WeightPart
from ..mixture import ExpertCount, SoftmaxRouted, renamed
from ..settings import register
from ..spec import Layer, Param

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@register("gpt_oss")
class GptOss(SoftmaxRouted):
    hidden_act: Literal["silu"] = "silu"  # pyright: ignore[reportIncompatibleVariableOverride]
    attention_bias: bool = True
    sliding_window: int | None = Field(default=128, gt=0)
    num_local_experts: ExpertCount = 128
    """`mixtral`, `gpt_oss`: the experts in a layer. Each is `intermediate_size` wide."""
    num_experts_per_tok: ExpertCount = 4
    swiglu_alpha: PositiveFloat = 1.702
    """`gpt_oss`: an expert's gate is x × sigmoid(this × x)."""
    swiglu_limit: PositiveFloat = 7.0
    """`gpt_oss`: the inputs of an expert's activation are clamped at this."""

    def layer(self, index: int) -> Layer:
        return Layer(mixer=self.attention(index, sinks=True), ffn=self.ffn(index), norm=self.norm)

    def experts(self) -> Experts:
        """A softmax over the picks alone equals one over all the experts that is then normalised."""
        activation = ClampedSwiglu(self.swiglu_alpha, self.swiglu_limit)
        return self.routed(
            self.num_local_experts,
            self.intermediate_size,
            activation=activation,
            linear_biases=True,
            router_name="router",
        )

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0

    hf_defaults = {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
    hf_defaults |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5}
    hf_defaults |= {"rope_theta": 150000.0, "sliding_window": 128, "layer_types": None, "attention_bias": True}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("rope_parameters") is None and not given.get("rope_scaling"):
            given = given | {"rope_parameters": _YARN}
        return super().from_hf(renamed(given, "num_experts", "num_local_experts"))

    def to_hf(self) -> dict[str, Any]:
        config = super().to_hf()  # Transformers wants a window even if no layer has one.
        return config | {"sliding_window": self.sliding_window or config["max_position_embeddings"]}

    def hf_weight(self, name: str, param: Param) -> WeightPart:
        weight = super().hf_weight(name, param)
        return weight.transposed() if name.endswith((GATE_UP, DOWN)) else weight

    def hf_tensors(self, weight: WeightPart) -> dict[str, WeightPart]:
        """Its experts are published fused."""
        return {weight.weight: weight}
