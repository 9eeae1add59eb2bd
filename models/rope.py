"""The settings of rotary positions. `ops/rotary.py` computes with them."""

from typing import Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, PositiveFloat, model_validator

from .settings import Settings, Size


class RopeScaling(Settings):
    """Stretches the rotary positions beyond the length that a model was trained on, as Transformers defines it."""

    model_config = ConfigDict(frozen=True)

    rope_type: Literal["linear", "dynamic", "yarn", "llama3"]
    """`dynamic` is fixed at `data.seq_len`."""
    factor: float = Field(ge=1)
    """How many times longer the context becomes."""
    original_max_position_embeddings: Size | None = None
    """`yarn`, `llama3`: the length before scaling. Default: `max_position_embeddings`."""
    low_freq_factor: PositiveFloat | None = None
    """`llama3`: frequencies with fewer rotations than this in the original length are fully interpolated."""
    high_freq_factor: PositiveFloat | None = None
    """`llama3`: frequencies with more rotations than this are not changed."""
    beta_fast: PositiveFloat | None = None
    """`yarn`: frequencies with more rotations than this are not changed. Default: 32."""
    beta_slow: PositiveFloat | None = None
    """`yarn`: frequencies with fewer rotations than this are fully interpolated. Default: 1."""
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
        if unused := sorted(set(self.model_dump(exclude_none=True)) - {"rope_type", *KEYS_OF_TYPE[self.rope_type]}):
            raise ValueError(f"rope_type {self.rope_type} does not use {', '.join(unused)}; remove it")
        low, high = self.low_freq_factor, self.high_freq_factor
        if self.rope_type == "llama3" and not (low and high and low < high):
            raise ValueError(f"rope_type llama3 needs low_freq_factor < high_freq_factor, not {low} and {high}")
        return self


KEYS_OF_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
    "yarn": set(RopeScaling.model_fields) - {"rope_type", "low_freq_factor", "high_freq_factor"},
}


class Rope(NamedTuple):
    size: int
    theta: float
    scaling: RopeScaling | None = None
    original_length: int = 0  # It is the length before scaling, for the types that use it.

    @classmethod
    def of(cls, size: int, theta: float, scaling: RopeScaling | None, max_positions: int) -> "Rope":
        """Settings that compute the same give equal results, however they spell the original length."""
        if not scaling or scaling.rope_type == "linear":
            return cls(size, theta, scaling)
        plain = scaling.model_copy(update={"original_max_position_embeddings": None})
        return cls(size, theta, plain, scaling.original_max_position_embeddings or max_positions)

    def at_length(self, seq_len: int) -> "Rope":
        """`dynamic` RoPE is plain RoPE with a base that depends on `seq_len`."""
        if not (self.scaling and self.scaling.rope_type == "dynamic"):
            return self
        growth = self.scaling.factor * max(seq_len / self.original_length, 1) - (self.scaling.factor - 1)
        return Rope(self.size, self.theta * growth ** (self.size / max(self.size - 2, 1)))
