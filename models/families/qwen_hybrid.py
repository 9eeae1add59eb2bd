"""Qwen3-Next and the text models of Qwen3.5: gated delta layers, with gated softmax attention in every fourth."""

import reprlib
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts
from ..hf_fields import FULL, MOST_LAYERS, Editable
from ..mixers.gated_attention import GatedAttention
from ..mixers.gated_delta import GatedDelta
from ..mixture import ExpertCount
from ..settings import Size, register
from ..spec import Layer, Mixer, Norm
from .partial_rotary import PartialRotary
from .qwen_routed import Qwen3Routed, QwenRouted

LINEAR = "linear_attention"


class _Hybrid(PartialRotary):
    hidden_act: Literal["silu"] = "silu"  # pyright: ignore[reportIncompatibleVariableOverride]
    partial_rotary_factor: float = Field(default=0.25, gt=0, le=1)
    full_attention_interval: PositiveInt = 4
    """The hybrids, which are `qwen3_next`, `qwen3_5_text` and `qwen3_5_moe_text`: one layer in this many has softmax
    attention, and the others linear attention."""
    full_attention_layers: list[NonNegativeInt] | None = None
    """The hybrids: in place of an interval, these layers have softmax attention, counted from 0."""
    linear_num_key_heads: int = Field(default=16, gt=0, le=4096)
    """The hybrids: linear attention's heads of Q and K, which tp and sp split."""
    linear_num_value_heads: int = Field(default=32, gt=0, le=4096)
    """The hybrids: linear attention's value heads, a multiple of its key heads."""
    linear_key_head_dim: Size = 128
    """The hybrids: the width of linear attention's heads of Q and K."""
    linear_value_head_dim: Size = 128
    """The hybrids: the width of linear attention's value heads."""
    linear_conv_kernel_dim: int = Field(default=4, ge=2, le=64)
    """The hybrids: the kernel size of linear attention's convolution."""

    fuses_projections: ClassVar[bool] = False

    def layer(self, index: int) -> Layer:
        return Layer(mixer=self.mixer(index), ffn=self.ffn(index), norm=self.norm)

    def mixer(self, index: int) -> Mixer:
        if self._is_full(index):
            return GatedAttention(**vars(self.attention(index, qk_norm=self.norm)))
        values_per_key = self.linear_num_value_heads // self.linear_num_key_heads
        return GatedDelta(
            num_heads=self.linear_num_key_heads,
            head_dim=values_per_key * self.linear_value_head_dim,
            key_dim=self.linear_key_head_dim,
            values_per_key=values_per_key,
            taps=self.linear_conv_kernel_dim,
            norm=Norm(self.rms_norm_eps),
            fused=self.fuses_projections,
        )

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, unit_offset=True)

    def _is_full(self, index: int) -> bool:
        if self.full_attention_layers is None:
            return (index + 1) % self.full_attention_interval == 0
        return index in self.full_attention_layers

    @model_validator(mode="before")
    @classmethod
    def _has_its_own_pattern(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(kinds := values.get("layer_types"), list) and LINEAR in kinds:
            raise ValueError(
                "layer_types only says which layers slide; set full_attention_interval or full_attention_layers"
            )
        return values

    @model_validator(mode="after")
    def _value_heads_divide(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"linear_num_value_heads={self.linear_num_value_heads} must be a multiple of "
                f"linear_num_key_heads={self.linear_num_key_heads}"
            )
        return self

    hf_untrained = {r"mtp\.": "multi-token prediction"}
    hf_defaults = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": False}
    hf_defaults |= {"vocab_size": 248320, "hidden_size": 2048, "max_position_embeddings": 32768}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("attn_output_gate") is False:
            raise Editable("attn_output_gate is false, and both Transformers and Ithaca always gate; remove it")
        # For text, the three axes of a multimodal rotation are equal, and so it is the plain one.
        plain = {
            name: {key: value for key, value in rope.items() if key not in ("mrope_section", "mrope_interleaved")}
            for name in ("rope_parameters", "rope_scaling")
            if isinstance(rope := given.get(name), dict)
        }
        fields = super().from_hf(given | plain) | {"full_attention_layers": None}
        kinds = given.get("layer_types")
        return fields if kinds is None else fields | _pattern(kinds, fields["num_hidden_layers"])

    def to_hf(self) -> dict[str, Any]:
        config = {key: value for key, value in super().to_hf().items() if key != "full_attention_layers"}
        return config | {"layer_types": [FULL if self._is_full(i) else LINEAR for i in range(self.num_hidden_layers)]}


def _pattern(kinds: Any, layers: Any) -> dict[str, Any]:
    """Prefers an interval, which also holds at another depth."""
    if not (
        isinstance(kinds, list) and len(kinds) == layers <= MOST_LAYERS and all(x in (FULL, LINEAR) for x in kinds)
    ):
        raise Editable(f"layer_types={reprlib.repr(kinds)} must have {FULL} or {LINEAR} for each of {layers} layers")
    full = [index for index, kind in enumerate(kinds) if kind == FULL]
    interval = full[0] + 1 if full else max(4, layers + 1)
    if full == list(range(interval - 1, layers, interval)):
        return {"full_attention_interval": interval}
    return {"full_attention_interval": 4, "full_attention_layers": full}


@register("qwen3_5_text")
class Qwen3_5(_Hybrid):
    hf_multimodal, hf_vision = "qwen3_5", ("visual",)
    hf_defaults = _Hybrid.hf_defaults | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}
    hf_defaults |= {"num_key_value_heads": 4}


class _SparseHybrid(_Hybrid, QwenRouted):  # pyright: ignore[reportIncompatibleVariableOverride]
    num_experts: ExpertCount = 256
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    """The hybrids with experts: the width of the shared expert."""

    def experts(self) -> Experts:
        shared = GatedMlp(width=self.shared_expert_intermediate_size)
        return replace(super().experts(), shared=shared, shared_name="shared_expert", gates_shared=True)


@register("qwen3_5_moe_text")
class Qwen3_5Moe(_SparseHybrid):
    intermediate_size: Size = 512  # It has no dense layer, so its `config.json` has no such key.

    hf_multimodal, hf_vision = "qwen3_5_moe", ("visual",)
    hf_defaults = _Hybrid.hf_defaults | {"intermediate_size": 512, "num_hidden_layers": 40}


@register("qwen3_next")
class Qwen3Next(_SparseHybrid, Qwen3Routed):  # pyright: ignore[reportIncompatibleVariableOverride]
    num_experts: ExpertCount = 512
    num_experts_per_tok: ExpertCount = 10

    fuses_projections = True
    hf_defaults = _Hybrid.hf_defaults | {"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48}
