"""Gated delta linear attention. The package `delta` runs its convolution and its recurrence across the ranks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...parallel_state.errors import Refusal
from ..spec import Init, Mixer, ModelSpec, Norm, Param, Weights, column, row

if TYPE_CHECKING:
    from torch import Tensor

    from ..ops.linears import Ops

# As in Mamba 2, heads start out remembering for between a few tokens and a few hundred.
_A_LOG, _DT_BIAS = Init(1.8, 0.7), Init(-4.6, 1.3)


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Mixer):
    """A head is one key head with all the value heads that it serves, so `head_dim` is their joint width.

    In every weight the rows of a head lie together, so that ranks can cut it. Transformers has the rows of
    `in_proj_qkv` and `conv1d` in three `sections` instead: all queries, all keys, all values.
    """

    name: str = "linear_attn"
    key_dim: int
    values_per_key: int
    taps: int = 4
    norm: Norm
    fused: bool = False  # As in Qwen3-Next, its projections are `in_proj_qkvz` and `in_proj_ba`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self).mix is not Mixer.mix:
            raise Refusal(f"the kernels mix a GatedDelta, so for `mix`, derive {type(self).__name__} from Mixer.")

    @property
    def value_dim(self) -> int:
        return self.head_dim // self.values_per_key

    @property
    def sections(self) -> tuple[int, int, int]:
        """Returns a head's channels of Q, K and V, which are those of its convolution."""
        return self.key_dim, self.key_dim, self.head_dim

    def params(self, hidden_size: int) -> dict[str, Param]:
        qkv, z, scalar = sum(self.sections), self.head_dim, self.values_per_key
        widths = {"qkvz": qkv + z, "ba": 2 * scalar} if self.fused else {"qkv": qkv, "b": scalar, "a": scalar, "z": z}
        params: dict[str, Param] = {}
        for name, width in widths.items():
            params |= column(f"in_proj_{name}", hidden_size, self.num_heads * width, heads="query")
        if not self.fused:
            params["in_proj_qkv.weight"] = params["in_proj_qkv.weight"]._replace(sections=self.sections)
        by_head = Param((self.num_heads * scalar,), tp_dim=0, heads="query")
        taps = by_head._replace(shape=(self.num_heads * qkv, 1, self.taps), role="matrix", sections=self.sections)
        return params | {
            "conv1d.weight": taps._replace(init=Init(std=(3 * self.taps) ** -0.5)),
            "A_log": by_head._replace(init=_A_LOG),
            "dt_bias": by_head._replace(init=_DT_BIAS),
            "norm.weight": self.norm.param(self.value_dim),
            **row("out_proj", self.num_heads * z, hidden_size, heads="query"),
        }

    def flops(self, length: int) -> int:
        """A token reads the state with its key, writes to it, and reads it with its query."""
        return 18 * length * self.num_heads * self.key_dim * self.head_dim

    def project(self, x: Tensor, weights: Weights, ops: Ops) -> list[Tensor]:
        """Returns Q, K and V side by side, before the convolution; and b and a side by side."""
        width = sum(self.sections)
        if self.fused:
            linears = weights["in_proj_qkvz"].of_each_head(width + self.head_dim, slice(width)), weights["in_proj_ba"]
        else:
            linears = weights["in_proj_qkv"], weights["in_proj_b"], weights["in_proj_a"]
        if ops.fp8 == "off":
            qkv, *scalars = ops.column(x, *linears)
        else:  # An error in the decay compounds from token to token, and these linears are tiny.
            [qkv], scalars = ops.column(x, linears[0]), replace(ops, fp8="off").column(x, *linears[1:])
        qkv = qkv.unflatten(1, (-1, width))
        return [qkv, ops.side_by_side(*(each.unflatten(1, (qkv.shape[1], -1)) for each in scalars))]

    def head_weights(self, weights: Weights) -> list[Tensor]:
        rates = (weights[name].view(-1, self.values_per_key) for name in ("A_log", "dt_bias"))
        return [weights["conv1d"].view(-1, sum(self.sections), self.taps), *rates]

    def gate_by_input(self, mixed: Tensor, x: Tensor, weights: Weights, ops: Ops) -> Tensor:
        width = sum(self.sections)
        if self.fused:
            [z] = ops.column(x, weights["in_proj_qkvz"].of_each_head(width + self.head_dim, slice(width, None)))
        else:
            [z] = ops.column(x, weights["in_proj_z"])
        normed = self.norm(mixed.unflatten(2, (-1, self.value_dim)), weights["norm"], ops)
        return normed.flatten(2) * ops.activation(z.view(mixed.shape), "silu")

    def output(self, mixed: Tensor, weights: Weights, ops: Ops) -> Tensor:
        return ops.row(mixed.flatten(1), weights["out_proj"])

    def ring_mode(self, asked: str) -> str:
        return "all_gather"

    @property
    def input_widths(self) -> tuple[int, int]:
        return sum(self.sections) + 2 * self.values_per_key, 0

    @property
    def gate_linears(self) -> dict[str, float]:
        share = self.head_dim / (sum(self.sections) + self.head_dim)
        return {"in_proj_qkvz": share} if self.fused else {"in_proj_z": 1}

    @property
    def has_kernels(self) -> bool:
        return True

    @property
    def ends_in_matmul(self) -> bool:
        return type(self) is GatedDelta

    @property
    def uses_linears_plainly(self) -> bool:
        return type(self) is GatedDelta


def gated_deltas(spec: ModelSpec) -> list[GatedDelta]:
    """Returns the distinct linear attentions of a model."""
    return [layer.mixer for layer in spec.kinds if isinstance(layer.mixer, GatedDelta)]
