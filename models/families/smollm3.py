"""SmolLM3: a Llama in which every fourth layer has no positions."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from ..architecture import Architecture
from ..hf_fields import layer_types
from ..settings import register
from ..spec import Layer


@register("smollm3")
class SmolLM3(Architecture):
    no_rope_layer_interval: PositiveInt = 4
    """`smollm3`: without `no_rope_layers`, one layer in this many has no rotary positions."""
    no_rope_layers: list[Annotated[int, Field(ge=0, le=1)]] | None = None
    """`smollm3`: one entry a layer. As in Transformers, 1 means that the layer does use RoPE."""

    def layer(self, index: int) -> Layer:
        attention = self.attention(index, rope=self.rope if self._rotates(index) else None)
        return Layer(mixer=attention, ffn=self.mlp(), norm=self.norm)

    def _rotates(self, index: int) -> bool:
        return bool(self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval)

    @model_validator(mode="after")
    def _covers_the_layers(self) -> Self:
        if self.no_rope_layers is not None and (entries := len(self.no_rope_layers)) < self.num_hidden_layers:
            raise ValueError(
                f"no_rope_layers has {entries} entries; num_hidden_layers={self.num_hidden_layers} needs as many"
            )
        return self

    hf_defaults = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    hf_defaults |= {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768}
    hf_defaults |= {"rope_theta": 2e6, "sliding_window": None, "layer_types": None, "tie_word_embeddings": True}
    hf_defaults |= {"attention_bias": False, "mlp_bias": False}
    hf_defaults |= {"pad_token_id": 128004, "bos_token_id": 128000, "eos_token_id": 128001}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        fields = super().from_hf(given)
        model = cls.model_validate(fields)
        # The list stays only where it says more than the interval, so that the depth can be overridden alone.
        if model.replace(no_rope_layers=None).spec == model.spec:
            fields["no_rope_layers"] = None
        slides = given.get("use_sliding_window") and model.sliding_window
        return fields | {"layer_types": layer_types(fields, lambda index: slides and not model._rotates(index))}

    def to_hf(self) -> dict[str, Any]:
        config, rotating = super().to_hf(), [int(self._rotates(index)) for index in range(self.num_hidden_layers)]
        return config | {"no_rope_layers": rotating, "use_sliding_window": config["sliding_window"] is not None}
