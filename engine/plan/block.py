"""What one kind of layer puts on a rank, worked out from its `Param`s and the widths that its mixer states."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ...models.adapters import Adapters, adapted, adapter_names, linear_name
from ...models.attention.heads import Heads, group_count
from ...models.ffn.experts import Experts
from ...models.mixers.softmax import SoftmaxAttention
from ...models.settings import ByValue
from ...models.spec import Layer, Param
from ...parallel_state.layout import chunks, overlap
from ..optim.interface import Optimizer

LEAST_MESSAGE = 2**16  # Weights whose shards have fewer elements share one collective, at the price of a copy.
ALIGNMENT = 8  # A shard starts at a multiple of this many elements, as a GPU's fastest kernels need.


class HeadCounts(NamedTuple):
    query: float
    kv: float


class HeadPlan(NamedTuple):
    """How a mixer's heads are dealt out. All counts but `exchanged` are those of the rank that has the most."""

    groups: int
    projected: HeadCounts  # A tp rank projects these.
    group: HeadCounts  # The largest group has these.
    attended: HeadCounts  # One sp rank attends with these of that group.
    exchanged: HeadCounts  # This is a tp rank's mean. A KV head counts for each group and sp rank that reads it.


class Sharding(NamedTuple):
    """All that decides a rank's share of a weight and of its state."""

    adapters: Adapters | None
    optimizer: ByValue[Optimizer]
    tp: int
    sp: int
    shards: int
    ep: int | None = None  # With it, only experts count, and `shards` is theirs. Without it, only the rest counts.

    @property
    def ranks(self) -> int:
        """Counts the ranks that split a weight for computing."""
        return self.ep or self.tp

    def counts(self, param: Param) -> bool:
        return (param.expert_dim is None) == (self.ep is None)


@dataclass(eq=False)
class Footprint:
    """Numbers of values on one tp rank, padded as FSDP pads them. 4-bit weights are only in `packed`."""

    gathered: float = 0
    trained: float = 0  # These of `gathered` have gradients and fp32 masters.
    packed: float = 0
    state: float = 0  # It is the optimizer's, after FSDP has sharded it.
    pinned_state_bytes: float = 0
    bundled: float = 0  # These of `trained` are copied into one message.
    gaps: float = 0  # So many lie between a rank's trained shards, to align them.

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*map(operator.add, vars(self).values(), vars(other).values()))

    def __mul__(self, count: float) -> "Footprint":
        return Footprint(*[count * each for each in vars(self).values()])


class Linears(NamedTuple):
    """Some linears of a sublayer, as the busiest tp rank computes with them."""

    number: int = 0
    adapted: int = 0
    features: float = 0  # They are counted on the side that tp splits, or else they are the outputs.
    inputs: int = 0  # It is the width of the other side.
    weights: float = 0
    copied: float = 0  # These of `weights` are some rows of a linear, and are copied for each use.


class BlockWork:
    def __init__(self, layer: Layer, hidden: int, sharding: Sharding) -> None:
        self.layer, self._sharding, mixer = layer, sharding, layer.mixer
        self.params = adapted(layer.params(hidden), sharding.adapters)
        self.experts = layer.ffn if isinstance(layer.ffn, Experts) else None
        self.qk_norm = mixer.qk_norm if isinstance(mixer, SoftmaxAttention) else None
        self.qk_norm_spans_heads = isinstance(mixer, SoftmaxAttention) and mixer.qk_norm_spans_heads
        self.value_is_adapted = adapter_names(f"{mixer.name}.v_proj.weight")[0] in self.params
        self._by_tp = mixer.heads.over_ranks(sharding.tp)

        columns = self._names(mixer.name, 0)
        gating = {name: mixer.gate_linears.get(linear_name(name), 0) for name in columns}
        in_kernels = {name: linear_name(name) in mixer.head_linears for name in columns}
        self.mixer_in = self._linears({name: 1 - gating[name] - in_kernels[name] for name in columns})
        self.gate, expanding = self._linears(gating), self._linears(in_kernels)
        self.mixer_out = self._linears(self._names(mixer.name, 1))
        self.ffn_in, self.ffn_out = (self._linears(self._names(layer.ffn.name, dim)) for dim in (0, 1))
        self.unsplit = self._linears(self._names(mixer.name, None))
        self.linears = self.mixer_in, self.gate, self.mixer_out, self.ffn_in, self.ffn_out
        # A token of a tp group meets these on one rank, outside the mixer's kernels.
        self.linear_weights = sum(each.weights for each in self.linears) + self.unsplit.weights / sharding.tp
        # What an adapter in the kernels has made of the latent travels with it.
        (query, kv), rank = mixer.input_widths, sharding.adapters.rank if sharding.adapters else 0
        self.input_widths = query, kv + expanding.adapted * rank

        sizes = [size_of(param, sharding) for param in self.params.values()]
        packs = bool(sharding.adapters and sharding.adapters.nf4 and not sharding.ep)
        held = sum(each.weights for each in (*self.linears, expanding, self.unsplit))
        self.size = sum(sizes, Footprint(packed=held * packs))
        self.mean_size = sum((mean_size_of(param, sharding) for param in self.params.values()), Footprint())
        self.gathers, self.reductions = fsdp_collectives(self.params.values(), sharding)
        self.largest_state = max(size.state for size in sizes)
        self.largest_shard = max(size.trained for size in sizes) / sharding.shards
        self.replicated = sum(replicated_values(param) for param in self.params.values())
        self.fetched = sum(map(self._fetched, self.params.values()))
        self.returned = sum(self._fetched(param) for param in self.params.values() if param.storage == "trained")

    def heads(self, most_groups: int) -> HeadPlan:
        mixer, sharding = self.layer.mixer, self._sharding
        return _head_plan(mixer.heads, sharding.tp, sharding.sp, most_groups if mixer.has_kernels else 1)

    def _names(self, sublayer: str, tp_dim: int | None) -> dict[str, float]:
        """Returns a sublayer's linears of one kind, each with a share of 1."""
        return {
            name: 1
            for name, param in self.params.items()
            if name.startswith(f"{sublayer}.") and param.role == "linear" and param.tp_dim == tp_dim
        }

    def _linears(self, shares: Mapping[str, float]) -> Linears:
        """Adds up some share of the features of each linear."""
        total = Linears()
        for name in filter(shares.get, shares):
            param, share = self.params[name], shares[name]
            features, inputs = share * max(map(len, self._used(param))), param.shape[1 - (param.tp_dim or 0)]
            total = Linears(
                number=total.number + 1,
                adapted=total.adapted + (adapter_names(name)[0] in self.params),
                features=total.features + features,
                inputs=max(total.inputs, inputs),
                weights=total.weights + features * inputs,
                copied=total.copied + features * inputs * (share < 1),
            )
        return total

    def _used(self, param: Param) -> list[range]:
        """Returns the features that each tp rank computes with."""
        if param.heads:
            return [param.features(share, self.layer.mixer.heads) for share in self._by_tp]
        return chunks(range(param.shape[param.tp_dim or 0]), self._sharding.tp if param.is_split else 1)

    def _fetched(self, param: Param) -> int:
        """Counts the values that all tp ranks compute with but do not store."""
        if not param.heads or param.tp_dim is None or param.storage == "nf4":
            return 0
        features = param.shape[param.tp_dim]
        pairs = zip(self._used(param), chunks(range(features), self._sharding.tp), strict=True)
        fetched = sum(len(used) - len(overlap(used, stored)) for used, stored in pairs)
        return fetched * math.prod(param.shape) // features


def size_of(param: Param, sharding: Sharding, rank: int = 0) -> Footprint:
    """Returns a weight's share on one rank of tp or ep. The first has the most. Routing biases are left out."""
    if not sharding.counts(param) or param.role == "buffer":
        return Footprint()
    values = sharding.shards * math.prod(map(len, param.spans(sharding.ranks, rank, sharding.shards)))
    if param.storage == "nf4":  # `BlockWork` counts all but the experts, since it goes by the heads in use.
        return Footprint(packed=math.prod(map(len, param.spans(sharding.ranks, rank))) * bool(sharding.ep))
    if param.storage == "frozen":
        return Footprint(gathered=values)
    shapes = sharding.optimizer.settings.sharded_state(param).values()
    state = [values / sharding.shards if shape == param.shape else math.prod(shape) for shape in shapes]
    return Footprint(
        gathered=values,
        trained=values,
        state=sum(state),
        pinned_state_bytes=sum(pinned(4 * each) for each in state),
        bundled=values * (values / sharding.shards < LEAST_MESSAGE),
        gaps=-(values // sharding.shards) % ALIGNMENT,
    )


def fsdp_collectives(params: Iterable[Param], sharding: Sharding) -> tuple[int, int]:
    """Counts the collectives that gather a unit's weights, and those that reduce its gradients."""
    sizes = [size for param in params if (size := size_of(param, sharding)).gathered]

    def count(learns: bool) -> int:
        is_large = [size.gathered / sharding.shards >= LEAST_MESSAGE for size in sizes if bool(size.trained) == learns]
        return sum(is_large) + (not all(is_large))

    return count(learns=True) + count(learns=False), count(learns=True)


def mean_size_of(param: Param, sharding: Sharding) -> Footprint:
    ranks = sharding.ranks if sharding.counts(param) and (not sharding.ep or param.shape[0] % sharding.ep) else 1
    return sum((size_of(param, sharding, rank) for rank in range(ranks)), Footprint()) * (1 / ranks)


def replicated_values(param: Param) -> int:
    """Counts a weight's values if it learns and every tp rank holds all of it."""
    return math.prod(param.shape) * (param.has_gradient and not param.is_split)


def pinned(size: float) -> int:
    """Torch's pinned allocator rounds up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length()


@lru_cache(maxsize=4096)
def _head_plan(whole: Heads, tp: int, sp: int, most_groups: int) -> HeadPlan:
    by_tp, query = whole.over_ranks(tp), len(whole.query)
    count = group_count(most_groups, query, tp, sp)
    groups = [group for heads in by_tp for group in heads.in_groups(count, sp)]
    shares = [share for group in groups for share in group.over_ranks(sp)]
    read = HeadCounts(query / tp, sum(len(share.kv) for share in shares) / tp)
    return HeadPlan(
        groups=count,
        projected=_most(by_tp),
        group=_most(groups),
        attended=_most(shares),
        exchanged=read,
    )


def _most(sets: list[Heads]) -> HeadCounts:
    return HeadCounts(max(len(heads.query) for heads in sets), max(len(heads.kv) for heads in sets))
