"""The `model` section, under the names that a Hugging Face `config.json` uses. Each family is a subclass of it."""

from abc import abstractmethod
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, SerializeAsAny, model_validator

from ..parallel_state.errors import Refusal
from . import hf_fields
from .ffn.dense import GatedMlp
from .ffn.experts import Balance
from .hf_fields import FULL, SLIDING
from .hf_tensors import WeightPart, by_expert
from .mixers.softmax import SoftmaxAttention
from .rope import Rope, RopeScaling
from .settings import ByValue, OpenSettings, Registry, Settings, Size
from .spec import FeedForward, Layer, Mixer, ModelSpec, Norm, Param, Shape

# What a recipe for a longer context changes in its model.
ROPE_KEYS, WINDOW_KEYS = ("rope_theta", "rope_scaling", "max_position_embeddings"), ("sliding_window", "layer_types")
CONTEXT_KEYS = (*ROPE_KEYS, *WINDOW_KEYS)


class SublayerKeys(Settings):
    """The keys of a sublayer that a config can put in place of a family's own."""

    @abstractmethod
    def build(self, model: "Architecture") -> Mixer | FeedForward: ...


class Replacement(OpenSettings):
    """One entry of `model.sublayers`."""

    registries = {"type": Registry("sublayer", SublayerKeys)}

    type: str
    """A registered sublayer. It takes the place of the mixer or of the feed-forward part, whichever it is."""
    layers: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """Counted from 0. Default: all."""


class Architecture(OpenSettings):
    """A decoder. A family overrides what differs from Llama's, as `docs/adding-a-model.md` describes."""

    model_type: str = "llama"
    """One of the [families](../README.md#models), or a plugin's."""
    vocab_size: Size
    """Any size; it may exceed the tokenizer's."""
    hidden_size: Size
    """The width of the residual stream."""
    intermediate_size: Size
    """The width of the MLP."""
    num_hidden_layers: int = Field(gt=0, le=hf_fields.MOST_LAYERS)
    """The number of blocks."""
    num_attention_heads: int = Field(gt=0, le=4096)
    """Query heads."""
    num_key_value_heads: Size | None = None
    """Default: one for each query head."""
    head_dim: Size | None = None
    """Default: `hidden_size / num_attention_heads`."""
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    """The activation of the MLP's gate. A family may have another default."""
    max_position_embeddings: int = Field(default=131072, gt=0)
    """The length that the model is meant for. A longer `data.seq_len` only warns."""
    rms_norm_eps: PositiveFloat = 1e-6
    """Added to the mean square in every norm."""
    rope_theta: float = Field(default=10000.0, gt=1)
    """The base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Context extension."""
    sliding_window: int | None = Field(default=None, gt=0)
    """A token sees this many tokens, itself included. In `gpt_oss` the default is 128."""
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    """Which layers use the window, one entry a layer. Default: all, or the family's pattern, if there is a window."""
    tie_word_embeddings: bool = False
    """The head shares the embedding's weight."""
    attention_bias: bool = False
    """Biases on Q, K, V and the attention's output."""
    mlp_bias: bool = False
    """Biases on the MLP's three linears."""
    initializer_range: float = Field(default=0.02, ge=0)
    """The standard deviation of random weights."""
    pad_token_id: int | None = None
    """As in Transformers, this token's input embedding gets no gradient."""
    bos_token_id: int | None = None
    """Carried into exports."""
    eos_token_id: int | list[int] | None = None
    """Carried into exports. Generation stops at it, if the tokenizer is that of `hf` and lists no stop tokens."""
    sublayers: list[SerializeAsAny[Replacement]] = []
    """Registered sublayers in place of the family's own, each as `{type: NAME, layers: [...]}` with its keys."""

    def layer(self, index: int) -> Layer:
        return Layer(mixer=self.attention(index), ffn=self.ffn(index), norm=self.norm)

    def ffn(self, index: int) -> FeedForward:
        return self.mlp()

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps)

    @property
    def embedding_scale(self) -> float:
        return 1

    @property
    def logit_softcap(self) -> float | None:
        return None

    def attention(self, index: int, **changes: Any) -> SoftmaxAttention:
        """Returns the attention that the keys describe for a layer, with some of its fields changed."""
        attention = SoftmaxAttention(
            num_heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_size,
            rope=self.rope,
            window=self.window(index),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        return replace(attention, **changes)

    def mlp(self) -> GatedMlp:
        return GatedMlp(width=self.intermediate_size, activation=self.hidden_act, bias=self.mlp_bias)

    @property
    def spec(self) -> ModelSpec:
        return _spec(ByValue(self))

    @property
    def family_keys(self) -> list[str]:
        return list(FAMILIES.all()[self.model_type].model_fields)

    def idle_keys(self) -> Iterator[str]:
        """Yields its family's own keys that are set, and without which it would be the same model."""
        for key in self.family_keys:
            field = type(self).model_fields[key]
            if key not in Architecture.model_fields and not field.is_required() and getattr(self, key) != field.default:
                with suppress(ValueError):
                    yield from [key] * (self.replace(**{key: field.default}).spec == self.spec)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def longest_context(self) -> int:
        """Returns the length that the model is made for, with any RoPE scaling."""
        longest, scaling = self.max_position_embeddings, self.rope_scaling
        scaled = (scaling.original_max_position_embeddings or longest) * scaling.factor if scaling else 0
        return max(longest, int(scaled))

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return Rope.of(self.head_size, self.rope_theta, self.rope_scaling, self.max_position_embeddings)

    def window(self, index: int) -> int | None:
        slides = self.layer_types[index] == SLIDING if self.layer_types else self.slides_by_default(index)
        return self.sliding_window if slides else None

    def slides_by_default(self, index: int) -> bool:
        return True

    def at_length(self, seq_len: int) -> Self:
        """Returns a model that computes the same at every length, which one with `dynamic` RoPE does not."""
        if (fixed := self.rope.at_length(seq_len)) == self.rope:
            return self
        return self.model_copy(update={"rope_theta": fixed.theta, "rope_scaling": None})

    def rope_stretch(self, seq_len: int) -> float:
        """It grows with the length of the slowest rotary wave, and so orders the extensions of one model."""
        fixed = self.at_length(seq_len)
        return fixed.rope_theta * (fixed.rope_scaling.factor if fixed.rope_scaling else 1)

    def parameter_shapes(self) -> dict[str, Shape]:
        return {name: param.shape for name, param in self.spec.params.items()}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        heads, layers = self.num_attention_heads, self.num_hidden_layers
        if heads % self.kv_heads:
            raise ValueError(f"num_attention_heads={heads} must be a multiple of num_key_value_heads={self.kv_heads}")
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"num_attention_heads={heads} does not divide hidden_size={self.hidden_size}; set head_dim"
            )
        if self.head_size % 2:
            raise ValueError(f"rotary positions need an even head_dim, not {self.head_size}")
        if self.layer_types is not None and len(self.layer_types) != layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries; num_hidden_layers={layers} needs as many"
            )
        if SLIDING in (self.layer_types or ()) and self.sliding_window is None:
            raise ValueError("layer_types has sliding_attention layers; set sliding_window too")
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ValueError(f"pad_token_id={self.pad_token_id} is beyond vocab_size={self.vocab_size}; set it to null")
        if beyond := [index for each in self.sublayers for index in each.layers or () if index >= layers]:
            raise ValueError(
                f"sublayers names layer {beyond[0]}, but with num_hidden_layers={layers} the last is {layers - 1}"
            )
        return self

    default_balance: ClassVar[Balance] = Balance(aux_loss=0.01)  # It is what `auto` means in the `moe` section.
    # Transformers' defaults for the family. It reads the biases and the windows only if they are listed here.
    hf_defaults: ClassVar[dict[str, Any]] = {}
    hf_multimodal: ClassVar[str | None] = None  # This `model_type` has the family as its `text_config`.
    hf_vision: ClassVar[tuple[str, ...]] = ()  # Only that model's images pass through these modules.
    # Stored modules that are no part of the model: a pattern that matches the start of their names, and what they are.
    hf_untrained: ClassVar[dict[str, str]] = {}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the keys of the section, from a `config.json`. What the family cannot compute is a `ValueError`."""
        flags = {
            key for key, field in cls.model_fields.items() if bool in (field.annotation, *get_args(field.annotation))
        }
        return hf_fields.read(given, cls._hf_keys(), flags)

    def to_hf(self) -> dict[str, Any]:
        """Returns a `config.json`. An export is refused unless `from_hf` gives the same model back."""
        kinds = [SLIDING if self.window(index) else FULL for index in range(self.num_hidden_layers)]
        explicit = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_size, "layer_types": kinds}
        values = self.model_dump(mode="json") | explicit
        names = {"architectures": [hf_class(self.model_type)], "model_type": self.model_type}
        return names | {key: values[key] for key in self._hf_keys() if key in values} | hf_fields.write_rope(values)

    def hf_weight(self, name: str, param: Param) -> WeightPart:
        """Returns a weight as Transformers holds it in memory."""
        return WeightPart.whole(name, param.shape, param.sections)

    def hf_tensors(self, weight: WeightPart) -> dict[str, WeightPart]:
        """Returns the tensors that hold such a weight in the family's published files, by their names there."""
        return by_expert(weight)

    def published_tensors(self, fused: Container[str] = ()) -> dict[str, WeightPart]:
        """Returns the tensors of the model's files. The weights that `fused` names are as Transformers holds them."""
        tensors = {}
        for name, param in self.spec.params.items():
            weight = self.hf_weight(name, param)
            tensors |= {name: weight} if name in fused else self.hf_tensors(weight)
        return tensors

    @classmethod
    def _hf_keys(cls) -> dict[str, Any]:
        """Returns the keys of a `config.json`, with their defaults. A family's own keys are among them."""
        fields = FAMILIES.all()[FAMILIES.name_of(cls) or ""].model_fields
        optional = {"model_type", "attention_bias", "mlp_bias", *WINDOW_KEYS, "rope_scaling", "sublayers"}
        defaults = {key: None if field.is_required() else field.default for key, field in fields.items()}
        return {key: default for key, default in defaults.items() if key not in optional} | cls.hf_defaults


FAMILIES = Registry("family", Architecture, built_in="ithaca.models.families")
Architecture.registries = {"model_type": FAMILIES}


def hf_class(model_type: str) -> str:
    return f"{FAMILIES.all()[model_type].__name__}ForCausalLM"


def spells_out(model: dict[str, Any]) -> bool:
    """Tells whether a `model` section gives its whole architecture, as presets and resolved configs do."""
    family = FAMILIES.all().get(str(model.get("model_type")), Architecture)
    return model.keys() >= family.model_fields.keys() - {"sublayers"}


@lru_cache(maxsize=32)
def _spec(architecture: ByValue[Architecture]) -> ModelSpec:
    model = architecture.settings
    layers = [model.layer(index) for index in range(model.num_hidden_layers)]
    for entry in model.sublayers:
        assert isinstance(entry, SublayerKeys)
        if not isinstance(sublayer := entry.build(model), Mixer | FeedForward):
            raise Refusal(f"`build` of the sublayer {entry.type} must return a Mixer or a FeedForward.")
        change: Any = {"mixer" if isinstance(sublayer, Mixer) else "ffn": sublayer}
        chosen = entry.layers or range(len(layers))
        layers = [replace(layer, **change) if index in chosen else layer for index, layer in enumerate(layers)]
    return ModelSpec(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        layers=tuple(layers),
        norm=model.norm,
        tied=model.tie_word_embeddings,
        padding_id=None if model.pad_token_id is None else model.pad_token_id % model.vocab_size,
        embedding_scale=model.embedding_scale,
        logit_softcap=model.logit_softcap,
    )
