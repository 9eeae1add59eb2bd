"""Causal softmax attention with grouped KV heads. `softmax_mixing.py` runs it through the kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...parallel_state.errors import Refusal
from ..attention.heads import Heads
from ..rope import Rope
from ..spec import LogitRows, Mixer, ModelSpec, Norm, Param, Weights, column, row

if TYPE_CHECKING:
    from torch import Tensor

    from ..ops.linears import Ops


@dataclass(frozen=True, kw_only=True)
class SoftmaxAttention(Mixer):
    kv_heads: int
    rope: Rope | None
    scale: float | None = None  # It multiplies the scores. None is 1 / √head_dim.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Norm | None = None
    qk_norm_spans_heads: bool = False  # The norms cover the whole projection, and not each head by itself.
    sinks: bool = False  # Each head has a learned logit that takes a share of the softmax, and has no value.

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self).mix is not Mixer.mix:
            raise Refusal(f"the kernels mix a SoftmaxAttention, so for `mix`, derive {type(self).__name__} from Mixer.")
        if self.qk_norm_spans_heads and type(self.qk_norm) is not Norm:
            raise Refusal("qk_norm_spans_heads needs qk_norm to be a plain Norm.")

    @property
    def heads(self) -> Heads:
        return Heads(range(self.num_heads), self.num_heads // self.kv_heads)

    def params(self, hidden_size: int) -> dict[str, Param]:
        query, kv = self.num_heads * self.head_dim, self.kv_heads * self.head_dim
        params = (
            column("q_proj", hidden_size, query, self.qkv_bias, heads="query")
            | column("k_proj", hidden_size, kv, self.qkv_bias, heads="kv")
            | column("v_proj", hidden_size, kv, self.qkv_bias, heads="kv")
            | row("o_proj", query, hidden_size, self.output_bias, heads="query")
        )
        if self.qk_norm and self.qk_norm_spans_heads:
            params["q_norm.weight"] = self.qk_norm.param(query)._replace(tp_dim=0, heads="query")
            params["k_norm.weight"] = self.qk_norm.param(kv)._replace(tp_dim=0, heads="kv")
        elif self.qk_norm:
            params["q_norm.weight"] = params["k_norm.weight"] = self.qk_norm.param(self.head_dim)
        if self.sinks:
            params["sinks"] = Param((self.num_heads,), tp_dim=0, heads="query")
        return params

    @property
    def qk_dim(self) -> int:
        """Returns the width of a head of Q and of K, as a kernel gets them."""
        return self.head_dim

    def flops(self, length: int) -> int:
        return 12 * attended_pairs(length, self.window) * self.num_heads * self.head_dim

    def project(self, x: Tensor, weights: Weights, ops: Ops) -> list[Tensor]:
        """Returns Q, K and V, before the QK norms and the rotation."""
        projected = ops.column(x, weights["q_proj"], weights["k_proj"], weights["v_proj"])
        return [y.unflatten(1, (-1, self.head_dim)) for y in projected]

    def head_weights(self, weights: Weights) -> list[Tensor]:
        return [weights["sinks"]] if self.sinks else []

    def output(self, mixed: Tensor, weights: Weights, ops: Ops) -> Tensor:
        return ops.row(mixed.flatten(1), weights["o_proj"])

    def ring_mode(self, asked: str) -> str:
        return asked

    @property
    def logit_rows(self) -> dict[str, LogitRows]:
        if self.qk_norm or type(self).project is not SoftmaxAttention.project:
            return {}
        return dict.fromkeys(("q_proj", "k_proj"), LogitRows(self.num_heads // self.kv_heads, ((self.head_dim, 0.5),)))

    @property
    def has_kernels(self) -> bool:
        return True

    @property
    def ends_in_matmul(self) -> bool:
        return type(self) is SoftmaxAttention and not self.qk_norm  # The gradient of a norm needs its input.

    @property
    def uses_linears_plainly(self) -> bool:
        return type(self) is SoftmaxAttention


def attentions(spec: ModelSpec) -> list[SoftmaxAttention]:
    """Returns the distinct softmax attentions of a model."""
    return [layer.mixer for layer in spec.kinds if isinstance(layer.mixer, SoftmaxAttention)]


def attended_pairs(length: int, window: int | None) -> int:
    """Tells how many (query, key) pairs a document has."""
    ramp = min(length, window or length)
    return ramp * (ramp + 1) // 2 + (length - ramp) * ramp
