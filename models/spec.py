"""What a weight, a layer and a model are. Building, sharding, planning, checkpoints and exports all derive from this.

It imports no torch, so that checking a config and planning stay quick. A sublayer computes with the tensors and the
`Ops` that it is handed. Between sublayers, each tp rank holds its own share of the tokens.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..parallel_state.errors import Refusal
from ..parallel_state.layout import chunks, even_parts, shard_box
from .attention.heads import Heads, features

if TYPE_CHECKING:
    from torch import Tensor

    from .ops.linears import Ops

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"

Shape = tuple[int, ...]
# A rank's tensors by name, less a final `.weight`. A linear's weight, bias and adapter are one entry.
Weights = dict[str, Any]


class Init(NamedTuple):
    """A normal distribution."""

    mean: float = 0
    std: float | None = None  # None is `model.initializer_range`.
    depth_scaled: bool = False  # `model.init_depth_scaling` shrinks it.


ZEROS, ONES = Init(0, 0), Init(1, 0)


class Param(NamedTuple):
    """The only statement about a weight."""

    shape: Shape
    init: Init = Init()
    # A vector does not decay. A linear is a matrix that goes through `Ops`, and so can have an adapter, FP8 or NF4.
    # A buffer has no gradient, and is whole and in fp32 on every rank.
    role: Literal["vector", "matrix", "linear", "embedding", "router", "buffer"] = "vector"
    tp_dim: int | None = None  # Without one, every tp rank holds all of it.
    heads: Literal["query", "kv"] | None = None  # `tp_dim` runs over these heads of the mixer, which are never cut.
    storage: Literal["trained", "frozen", "nf4"] = "trained"
    expert_dim: Literal[0] | None = None  # It runs over experts, which ep shares out.
    sections: tuple[int, ...] = ()  # Each head has these runs of rows. Transformers has all heads' first runs first.
    matrices: int = 1  # Its rows, or an expert's, are so many matrices, which Hugging Face's files hold apart.

    @property
    def has_gradient(self) -> bool:
        return self.storage == "trained" and self.role != "buffer"

    @property
    def is_split(self) -> bool:
        """Tells whether tp or ep splits it. If not, every tp rank has a copy."""
        return (self.tp_dim, self.expert_dim) != (None, None)

    def spans(self, ranks: int, rank: int, shards: int = 1, shard: int = 0) -> list[range]:
        """Returns the box that a rank stores. The `ranks` of tp cut `tp_dim`, or those of ep cut `expert_dim`."""
        spans = [range(size) for size in self.shape]
        if self.tp_dim is not None:
            spans[self.tp_dim] = chunks(spans[self.tp_dim], ranks)[rank]
        if self.expert_dim is not None:
            spans[0] = even_parts(spans[0], ranks)[rank]
        return spans if self.role == "buffer" else shard_box(spans, shards, shard)

    def features(self, part: Heads, whole: Heads) -> range:
        """Returns the places along `tp_dim` that belong to some of the mixer's heads."""
        assert self.heads and self.tp_dim is not None, "a Param that has `heads` needs a `tp_dim`"
        return features(getattr(part, self.heads), self.shape[self.tp_dim] // len(getattr(whole, self.heads)))


def column(name: str, inputs: int, outputs: int, bias: bool = False, heads: Any = None) -> dict[str, Param]:
    """States a linear whose outputs are split over tp, for `Ops.column`."""
    params = {f"{name}.weight": Param((outputs, inputs), role="linear", tp_dim=0, heads=heads)}
    return params | ({f"{name}.bias": Param((outputs,), ZEROS, tp_dim=0, heads=heads)} if bias else {})


def row(name: str, inputs: int, outputs: int, bias: bool = False, heads: Any = None) -> dict[str, Param]:
    """States a linear whose inputs are split over tp, for `Ops.row`."""
    params = {f"{name}.weight": Param((outputs, inputs), Init(depth_scaled=True), role="linear", tp_dim=1, heads=heads)}
    return params | ({f"{name}.bias": Param((outputs,), ZEROS)} if bias else {})


def unsplit(name: str, inputs: int, outputs: int, bias: bool = False) -> dict[str, Param]:
    """States a narrow linear that every tp rank holds whole, for `Ops.unsplit`."""
    return {key: param._replace(tp_dim=None) for key, param in column(name, inputs, outputs, bias).items()}


def prefixed(prefix: str, params: dict[str, Param]) -> dict[str, Param]:
    return {f"{prefix}.{name}": param for name, param in params.items()}


@dataclass(frozen=True)
class Norm:
    """RMSNorm over the last dimension. With `unit_offset` it scales by 1 + weight."""

    eps: float
    unit_offset: bool = False

    def param(self, size: int) -> Param:
        return Param((size,), ZEROS if self.unit_offset else ONES)

    def __call__(self, x: Tensor, weight: Tensor, ops: Ops) -> Tensor:
        if self.unit_offset:  # In bf16 the sum would round a small weight away.
            return ops.norm(x.float(), 1 + weight.float(), self.eps).to(x.dtype)
        return ops.norm(x, weight, self.eps)


class LogitRows(NamedTuple):
    """How a linear's rows are scaled so that a head's logits shrink by some factor."""

    heads: int  # So many neighbouring query heads are scaled alike, since they share a key.
    sections: tuple[tuple[int, float], ...]  # A head has these runs of rows. Each takes this power of the factor.


@dataclass(frozen=True, kw_only=True)
class Sublayer(ABC):
    name: str

    def __post_init__(self) -> None:
        if changeable := [name for name, value in vars(self).items() if not isinstance(value, Hashable)]:
            raise Refusal(f"{type(self).__name__}.{changeable[0]} cannot be hashed. Make it a tuple.")

    @abstractmethod
    def params(self, hidden_size: int) -> dict[str, Param]:
        """Returns its weights, named as in a checkpoint from `name` on."""

    @property
    def ends_in_matmul(self) -> bool:
        """Tells whether recomputation may skip the last matmul of `project` or `forward`: no gradient needs it."""
        return False

    @property
    def uses_linears_plainly(self) -> bool:
        """Tells whether each linear goes unchanged into one matmul, whose input's gradient is needed.

        That matmul may then sum the weight's gradient itself. The compiler cannot see this, and would drop or merge
        the backward passes of any other use.
        """
        return False


@dataclass(frozen=True, kw_only=True)
class Mixer(Sublayer):
    """The part of a layer in which tokens meet. Its heads are independent, so ranks can share them out."""

    name: str = "self_attn"
    num_heads: int
    head_dim: int  # A head is this wide in what `mix` gives.
    window: int | None = None  # Softmax attention sees this many tokens, the query's own included.

    @property
    def heads(self) -> Heads:
        return Heads(range(self.num_heads), 1)

    def flops(self, length: int) -> int:
        """Returns what `mix` costs for one document, forward and backward."""
        return 0

    def compress_input(self, x: Tensor, weights: Weights, ops: Ops) -> Tensor:
        """Does, token by token, what all heads share. Its result is the input of `project`."""
        return x

    @abstractmethod
    def project(self, x: Tensor, weights: Weights, ops: Ops) -> list[Tensor]:
        """Maps [tokens / tp, hidden], token by token, to tensors of [tokens, this tp rank's heads, any width]."""

    def mix(self, inputs: list[Tensor], weights: Weights, positions: Tensor) -> Tensor:
        """Maps some heads of `project`'s tensors, for the whole micro-batch, to [tokens, those heads, head_dim].

        `positions` is 0 where a document starts. Weights that have `heads` come cut down to those in hand.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `mix` method")

    def head_weights(self, weights: Weights) -> list[Tensor]:
        """Returns the weights that Ithaca's own kernels need beside `project`'s tensors, each as [heads, ...]."""
        return []

    def gate_by_input(self, mixed: Tensor, x: Tensor, weights: Weights, ops: Ops) -> Tensor:
        """Changes `mixed`, token by token, by the mixer's input `x`. What it projects never travels with the heads."""
        return mixed

    @abstractmethod
    def output(self, mixed: Tensor, weights: Weights, ops: Ops) -> Tensor:
        """Maps [tokens, this tp rank's heads, head_dim], token by token, to [tokens / tp, hidden]."""

    def ring_mode(self, asked: str) -> str:
        """Returns the `parallel.ring_mode` whose collectives it uses on the ring."""
        return "p2p"

    @property
    def logit_rows(self) -> dict[str, LogitRows]:
        """Tells QK-clip which linears make the attention's logits, unless a norm would undo their scaling."""
        return {}

    @property
    def input_widths(self) -> tuple[int, int]:
        """Tells the planner how wide all of `project`'s tensors are: for a head, and for a KV head."""
        return self.head_dim, 2 * self.head_dim

    @property
    def gate_linears(self) -> dict[str, float]:
        """Tells the planner which linears `gate_by_input` applies, and what share of their outputs."""
        return {}

    @property
    def head_linears(self) -> tuple[str, ...]:
        """Tells the planner which linears are among `head_weights`, and so are applied by the kernels."""
        return ()

    @property
    def has_kernels(self) -> bool:
        """Tells whether Ithaca mixes it, by groups of heads and wherever its documents are placed."""
        return False

    @property
    def compresses(self) -> bool:
        return type(self).compress_input is not Mixer.compress_input

    @property
    def is_gated(self) -> bool:
        return type(self).gate_by_input is not Mixer.gate_by_input


@dataclass(frozen=True, kw_only=True)
class FeedForward(Sublayer):
    """The part of a layer that takes each token by itself."""

    name: str = "mlp"
    losses: tuple[str, ...] = ()  # If it names any, `forward` gives a list: its output, then each loss by token.

    @abstractmethod
    def forward(self, x: Tensor, weights: Weights, ops: Ops) -> Tensor | list[Tensor]:
        """Takes and returns [tokens / tp, hidden]."""


class Norms(NamedTuple):
    """The names of the norms around a sublayer: the layer adds `after(sublayer(before(x)))` to `x`."""

    before: str | None = None
    after: str | None = None


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer: Mixer
    ffn: FeedForward
    norm: Norm
    mixer_norms: Norms = Norms(before="input_layernorm")
    ffn_norms: Norms = Norms(before="post_attention_layernorm")

    def params(self, hidden_size: int) -> dict[str, Param]:
        params = {}
        for sublayer, norms in (self.mixer, self.mixer_norms), (self.ffn, self.ffn_norms):
            params |= {f"{name}.weight": self.norm.param(hidden_size) for name in norms if name}
            params |= prefixed(sublayer.name, sublayer.params(hidden_size))
        return params

    @property
    def ends_in_matmul(self) -> bool:
        return self.ffn.ends_in_matmul and not self.ffn_norms.after

    def normed(self, x: Tensor, name: str | None, weights: Weights, ops: Ops) -> Tensor:
        return self.norm(x, weights[name], ops) if name else x


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that a model computes. Two architectures with equal specs are the same model."""

    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm: Norm
    tied: bool
    padding_id: int | None
    embedding_scale: float
    logit_softcap: float | None

    @cached_property
    def kinds(self) -> dict[Layer, list[int]]:
        """Returns the distinct layers, and the places of each."""
        kinds: dict[Layer, list[int]] = {}
        for index, layer in enumerate(self.layers):
            kinds.setdefault(layer, []).append(index)
        return kinds

    @cached_property
    def params(self) -> dict[str, Param]:
        """Returns every weight under its Hugging Face name. A tied head has no entry of its own."""
        params = {EMBEDDING: self.table}
        for index, layer in enumerate(self.layers):
            params |= prefixed(f"model.layers.{index}", layer.params(self.hidden_size))
        params[FINAL_NORM] = self.norm.param(self.hidden_size)
        return params if self.tied else params | {HEAD: self.table}

    @cached_property
    def linears(self) -> dict[str, Param]:
        return {name: param for name, param in self.params.items() if param.role == "linear"}

    @property
    def table(self) -> Param:
        """States the embedding, and the head likewise."""
        return Param((self.vocab_size, self.hidden_size), role="embedding", tp_dim=0)

    @property
    def windows(self) -> set[int | None]:
        """Returns the windows for which a micro-batch needs routes."""
        return {layer.mixer.window for layer in self.kinds if layer.mixer.has_kernels}

    @property
    def losses(self) -> list[str]:
        """Names the losses that its layers give."""
        return [name for layer in self.kinds for name in layer.ffn.losses]

    def mixing_flops(self, lengths: Iterable[int]) -> int:
        """Counts what documents of these lengths cost in the mixers, besides their linears."""
        kinds = self.kinds.items()
        return sum(len(places) * layer.mixer.flops(length) for length in lengths for layer, places in kinds)

    def __hash__(self) -> int:
        """The planner's caches hash a spec thousands of times, and its layers are many."""
        return hash((self.vocab_size, self.hidden_size, len(self.layers)))
