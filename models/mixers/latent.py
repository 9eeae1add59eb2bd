"""DeepSeek's latent attention: all heads' keys and values are expanded from one narrow vector a token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...parallel_state.errors import Refusal
from ..rope import Rope
from ..spec import LogitRows, Norm, Param, Weights, column, row, unsplit
from .softmax import SoftmaxAttention, attended_pairs

if TYPE_CHECKING:
    from torch import Tensor

    from ..ops.linears import Ops

LATENT_NORM = Norm(1e-6)  # Transformers takes this, whatever the model's other norms have.


@dataclass(frozen=True, kw_only=True)
class LatentAttention(SoftmaxAttention):
    """The rotary key and the latent travel as its one KV head. `head_dim` is the width of a value.

    A head of Q or K has `unrotated_dim` channels and then `rope.size` rotated ones.
    """

    kv_heads: int = 1
    rope: Rope  # pyright: ignore[reportIncompatibleVariableOverride]
    scale: float  # pyright: ignore[reportIncompatibleVariableOverride, reportGeneralTypeIssues]
    unrotated_dim: int
    kv_rank: int
    q_rank: int | None  # Without one, queries come straight from the stream.
    interleaved: bool = True  # The rotation pairs adjacent channels.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sinks or self.qk_norm or self.kv_heads != 1:
            raise Refusal("a LatentAttention has no sinks, no qk_norm and no kv_heads of its own. Remove them.")

    @property
    def query_dim(self) -> int:
        return self.unrotated_dim + self.rope.size

    @property
    def qk_dim(self) -> int:
        """No kernel takes values that are wider than the keys, so those are then padded."""
        return max(self.query_dim, self.head_dim)

    def params(self, hidden_size: int) -> dict[str, Param]:
        heads = self.num_heads
        queries = column("q_proj", hidden_size, heads * self.query_dim, heads="query")
        if self.q_rank:
            queries = column("q_b_proj", self.q_rank, heads * self.query_dim, heads="query")
            queries |= {"q_a_layernorm.weight": LATENT_NORM.param(self.q_rank)}
            queries |= unsplit("q_a_proj", hidden_size, self.q_rank, self.qkv_bias)
        return (
            queries
            | unsplit("kv_a_proj_with_mqa", hidden_size, self.kv_rank + self.rope.size, self.qkv_bias)
            | {"kv_a_layernorm.weight": LATENT_NORM.param(self.kv_rank)}
            | column("kv_b_proj", self.kv_rank, heads * (self.unrotated_dim + self.head_dim), heads="query")
            | row("o_proj", heads * self.head_dim, hidden_size, self.output_bias, heads="query")
        )

    def flops(self, length: int) -> int:
        return 6 * attended_pairs(length, self.window) * self.num_heads * (self.query_dim + self.head_dim)

    def compress_input(self, x: Tensor, weights: Weights, ops: Ops) -> Tensor:
        """Returns, side by side, the input of the queries' linear, the rotary key and the latent."""
        if self.q_rank:
            x, kv = ops.unsplit(x, weights["q_a_proj"], weights["kv_a_proj_with_mqa"])
            x = LATENT_NORM(x, weights["q_a_layernorm"], ops)
        else:
            [kv] = ops.unsplit(x, weights["kv_a_proj_with_mqa"])
        latent, key = kv.split([self.kv_rank, self.rope.size], dim=1)
        latent = weights["kv_b_proj"].widen_input(LATENT_NORM(latent, weights["kv_a_layernorm"], ops))
        return ops.side_by_side(x, *self._pairs(key), latent)

    def project(self, x: Tensor, weights: Weights, ops: Ops) -> list[Tensor]:
        """Returns Q with its rotary channels first, and the rotary key and the latent in place of K and V."""
        shared = self.rope.size + weights["kv_b_proj"].widened_inputs(self.kv_rank)
        x, kv = x.split([x.shape[1] - shared, shared], dim=1)
        [q] = ops.column(x.contiguous(), weights["q_b_proj" if self.q_rank else "q_proj"])
        unrotated, rotary = q.unflatten(1, (-1, self.query_dim)).split([self.unrotated_dim, self.rope.size], dim=2)
        q = ops.side_by_side(*self._pairs(rotary), unrotated, width=self.qk_dim)
        return [q, *ops.all_tokens(kv)[:, None].split([self.rope.size, shared - self.rope.size], dim=2)]

    def head_weights(self, weights: Weights) -> list[Tensor]:
        matrix = weights["kv_b_proj"].widened(self.kv_rank, weights["kv_a_layernorm"].dtype)
        return [matrix.unflatten(0, (-1, self.unrotated_dim + self.head_dim))]

    def _pairs(self, rotary: Tensor) -> list[Tensor]:
        """Puts the channels in the order that `rotate` pairs. Q and K change alike, so no score does."""
        return [rotary[..., 0::2], rotary[..., 1::2]] if self.interleaved else [rotary]

    @property
    def logit_rows(self) -> dict[str, LogitRows]:
        """All heads share the rotary key, so a query's rotary rows take the whole factor."""
        if type(self).project is not LatentAttention.project:
            return {}
        return {
            "q_b_proj" if self.q_rank else "q_proj": LogitRows(1, ((self.unrotated_dim, 0.5), (self.rope.size, 1))),
            "kv_b_proj": LogitRows(1, ((self.unrotated_dim, 0.5), (self.head_dim, 0))),
        }

    @property
    def input_widths(self) -> tuple[int, int]:
        return self.qk_dim, self.rope.size + self.kv_rank

    @property
    def head_linears(self) -> tuple[str, ...]:
        return ("kv_b_proj",)

    @property
    def ends_in_matmul(self) -> bool:
        return type(self) is LatentAttention

    @property
    def uses_linears_plainly(self) -> bool:
        return type(self) is LatentAttention
