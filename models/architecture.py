"""What a model computes, under the names that a Hugging Face `config.json` uses."""

from collections.abc import Collection
from typing import Literal, Self, get_args

from pydantic import Field, PositiveFloat, model_validator

from .settings import Settings, Size

Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PROJECTIONS: tuple[Projection, ...] = get_args(Projection)
# What a recipe for a longer context changes in its model.
ROPE_KEYS, WINDOW_KEYS = ("rope_theta", "rope_scaling", "max_position_embeddings"), ("sliding_window", "layer_types")
CONTEXT_KEYS = (*ROPE_KEYS, *WINDOW_KEYS)


class RopeScaling(Settings):
    """Stretches the rotary positions beyond the length that a model was trained on, as Transformers defines it."""

    rope_type: Literal["linear", "dynamic", "yarn", "llama3"]
    """`dynamic` is fixed at `data.seq_len`."""
    factor: float = Field(ge=1)
    """How many times longer the context becomes."""
    original_max_position_embeddings: Size | None = None
    """`yarn`, `llama3`: the length before scaling. Default: `max_position_embeddings`."""
    low_freq_factor: PositiveFloat | None = None
    """`llama3`: waves that turn fewer times than this in the original length are fully stretched."""
    high_freq_factor: PositiveFloat | None = None
    """`llama3`: waves that turn more times than this are left alone."""
    beta_fast: PositiveFloat | None = None
    """`yarn`: waves that turn more times than this are left alone. Default: 32."""
    beta_slow: PositiveFloat | None = None
    """`yarn`: waves that turn fewer times than this are fully stretched. Default: 1."""
    attention_factor: PositiveFloat | None = None
    """`yarn`: multiplies queries and keys. Default: from `factor`."""
    mscale: float | None = None
    """`yarn`: with `mscale_all_dim`, sets the default `attention_factor`."""
    mscale_all_dim: float | None = None
    """`yarn`: see `mscale`."""
    truncate: bool | None = None
    """`yarn`: round the ramp's ends to whole dimensions. Default: true."""

    @model_validator(mode="after")
    def _keys_fit_the_type(self) -> Self:
        llama3 = {"original_max_position_embeddings", "low_freq_factor", "high_freq_factor"}
        yarn = set(type(self).model_fields) - {"low_freq_factor", "high_freq_factor"}
        used = {"llama3": llama3, "yarn": yarn}.get(self.rope_type, set()) | {"rope_type", "factor"}
        if unused := sorted(set(self.model_dump(exclude_none=True)) - used):
            raise ValueError(f"rope_type {self.rope_type} does not use {', '.join(unused)}; remove it")
        low, high = self.low_freq_factor, self.high_freq_factor
        if self.rope_type == "llama3" and not (low and high and low < high):
            raise ValueError(f"rope_type llama3 needs low_freq_factor < high_freq_factor, not {low} and {high}")
        return self


class Architecture(Settings):
    """A decoder of the Llama family."""

    model_type: Literal["llama", "qwen2", "qwen3", "mistral"] = "llama"
    """`qwen2` has biases on Q, K and V; `qwen3` normalises each head of Q and K."""
    vocab_size: Size
    """Any size; it may exceed the tokenizer's."""
    hidden_size: Size
    """The width of the residual stream."""
    intermediate_size: Size
    """The width of the MLP."""
    num_hidden_layers: int = Field(gt=0, le=4096)
    """The number of blocks."""
    num_attention_heads: int = Field(gt=0, le=4096)
    """Query heads."""
    num_key_value_heads: Size | None = None
    """Default: one for each query head."""
    head_dim: Size | None = None
    """Default: `hidden_size / num_attention_heads`."""
    hidden_act: Literal["silu"] = "silu"
    """The MLP's gate."""
    max_position_embeddings: int = Field(default=131072, gt=0)
    """The length that the model is meant for. A longer `data.seq_len` only warns."""
    rms_norm_eps: PositiveFloat = 1e-6
    """Added to the mean square in every norm."""
    rope_theta: float = Field(default=10000.0, gt=1)
    """The base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Context extension."""
    sliding_window: int | None = Field(default=None, gt=0)
    """A token sees this many tokens, itself included."""
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    """Which layers use the window, one entry a layer. Default: all, if there is a window."""
    tie_word_embeddings: bool = False
    """The head shares the embedding's weight."""
    attention_bias: bool = False
    """Biases on Q, K, V and the attention's output."""
    mlp_bias: bool = False
    """Biases on the MLP's three linears."""
    initializer_range: float = Field(default=0.02, ge=0)
    """The standard deviation of random weights."""
    pad_token_id: int | None = None
    """As in Transformers, looking this token up gives its embedding no gradient."""
    bos_token_id: int | None = None
    """Carried into exports."""
    eos_token_id: int | list[int] | None = None
    """Carried into exports."""

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias or self.model_type == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.model_type == "qwen3"

    def window(self, layer: int) -> int | None:
        return None if self.layer_types and self.layer_types[layer] == "full_attention" else self.sliding_window

    def at_length(self, seq_len: int) -> Self:
        """The same mathematics at every length. `dynamic` RoPE is plain RoPE with a base that depends on `seq_len`."""
        if not (self.rope_scaling and self.rope_scaling.rope_type == "dynamic"):
            return self
        factor, size = self.rope_scaling.factor, self.head_size
        growth = factor * max(seq_len / self.max_position_embeddings, 1) - (factor - 1)
        theta = self.rope_theta * growth ** (size / max(size - 2, 1))
        return self.model_copy(update={"rope_theta": theta, "rope_scaling": None})

    def rope_stretch(self, seq_len: int) -> float:
        """It grows with the length of the slowest rotary wave, and so orders the extensions of one model."""
        fixed = self.at_length(seq_len)
        return fixed.rope_theta * (fixed.rope_scaling.factor if fixed.rope_scaling else 1)

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter under its Hugging Face name. A tied head has no entry of its own."""
        hidden, mlp = self.hidden_size, self.intermediate_size
        q, kv = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        linears = {
            "self_attn.q_proj": (q, hidden, self.qkv_bias),
            "self_attn.k_proj": (kv, hidden, self.qkv_bias),
            "self_attn.v_proj": (kv, hidden, self.qkv_bias),
            "self_attn.o_proj": (hidden, q, self.attention_bias),
            "mlp.gate_proj": (mlp, hidden, self.mlp_bias),
            "mlp.up_proj": (mlp, hidden, self.mlp_bias),
            "mlp.down_proj": (hidden, mlp, self.mlp_bias),
        }
        block: dict[str, tuple[int, ...]] = {f"{name}.weight": shape[:2] for name, shape in linears.items()}
        block |= {f"{name}.bias": (rows,) for name, (rows, _, bias) in linears.items() if bias}
        block |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        if self.qk_norm:
            block |= {"self_attn.q_norm.weight": (self.head_size,), "self_attn.k_norm.weight": (self.head_size,)}
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (self.vocab_size, hidden)}
        for layer in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
        shapes["model.norm.weight"] = (hidden,)
        if not self.tie_word_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, hidden)
        return shapes

    def projection_shapes(self, targets: Collection[str] = PROJECTIONS) -> dict[str, tuple[int, ...]]:
        """The weights of the blocks' linears."""
        endings = tuple(f".{target}.weight" for target in targets)
        return {name: shape for name, shape in self.parameter_shapes().items() if name.endswith(endings)}

    def adapter_shapes(self, rank: int, targets: Collection[str]) -> dict[str, tuple[int, ...]]:
        """The two matrices of each adapter, named as in PEFT."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, (outputs, inputs) in self.projection_shapes(targets).items():
            linear = name.removesuffix(".weight")
            shapes |= {f"{linear}.lora_A.weight": (rank, inputs), f"{linear}.lora_B.weight": (outputs, rank)}
        return shapes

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
        if "sliding_attention" in (self.layer_types or ()) and self.sliding_window is None:
            raise ValueError("layer_types has sliding_attention layers; set sliding_window too")
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ValueError(f"pad_token_id={self.pad_token_id} is beyond vocab_size={self.vocab_size}; set it to null")
        return self


def attended_pairs(length: int, window: int | None) -> int:
    """How many (query, key) pairs a document has."""
    ramp = min(length, window or length)
    return ramp * (ramp + 1) // 2 + (length - ramp) * ramp
