"""What one rank holds and works on, in tokens, heads and parameters. Memory, traffic and speed all start here."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from ...models.attention.heads import Heads, group_count
from ...models.savings import Savings
from ...parallel_state.layout import SHARD_AXES, Layout, chunks
from ..config.schema import Config
from ..fit import BatchShape, stage_layers

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class HeadCounts(NamedTuple):
    query: float
    kv: float


class HeadPlan(NamedTuple):
    """The first three counts of heads are the worst rank's."""

    groups: int
    projected: HeadCounts  # by a tp rank
    group: HeadCounts  # of those, in the largest group
    attended: HeadCounts  # of that group, by one sp rank
    exchanged: HeadCounts  # a tp rank's mean, with a KV head counted for each group and sp rank that reads it


class Units(NamedTuple):
    """Parameters of one tp rank, padded as FSDP pads them."""

    block: float
    vocabulary: float  # of the embedding, and as many of the head
    norm: float
    largest: float  # single parameter of a block


class Layers(NamedTuple):
    """How many of some layers are of each kind. They lie in this order."""

    with_attention: int  # recomputed, with attention's output kept
    bare: int  # recomputed from their input alone
    whole: int  # all activations kept


@dataclass(frozen=True)
class Work:
    config: Config
    layout: Layout
    savings: Savings
    value_bytes: int
    device: str = "cuda"  # or cpu; or fake, which runs the CPU's code but offloads as a GPU does
    compiled: bool = False

    @cached_property
    def shape(self) -> BatchShape:
        return BatchShape.of(self.config, self.layout)

    @cached_property
    def tokens(self) -> int:
        """Of a micro-batch, on a tp group."""
        return self.shape.tokens // (self.layout.ring * self.layout.sp)

    @cached_property
    def stream_bytes(self) -> int:
        """A rank's share of the residual stream."""
        return self.tokens // self.layout.tp * self.config.model.hidden_size * self.value_bytes

    @cached_property
    def shards(self) -> int:
        return self.layout.size(*SHARD_AXES)

    @cached_property
    def stages(self) -> list[range]:
        return stage_layers(self.config)

    @cached_property
    def unit_shapes(self) -> Shapes:
        """Of a model with one block."""
        return tuple(self.config.model.model_copy(update={"num_hidden_layers": 1}).parameter_shapes().items())

    @cached_property
    def units(self) -> Units:
        """Those of tp rank 0, which has the most."""
        return units_of(self.unit_shapes, self.layout.tp, 0, self.shards)

    def heads(self, recomputed: bool) -> HeadPlan:
        model, groups = self.config.model, self.savings.head_groups if recomputed else 1
        return _head_plan(model.num_attention_heads, model.kv_heads, self.layout.tp, self.layout.sp, groups)

    def kinds(self, layers: range) -> Layers:
        keeps, recomputes = (
            min(max(limit - layers.start, 0), len(layers))
            for limit in (self.savings.keep_attention_layers, self.savings.recompute_layers)
        )
        return Layers(keeps, recomputes - keeps, len(layers) - recomputes)

    def tiles(self, tile_tokens: int) -> int:
        return math.ceil(self.tokens // self.layout.tp / max(1, tile_tokens // self.layout.tp)) if tile_tokens else 1

    def ends(self, pp_rank: int) -> tuple[bool, bool]:
        """Whether a pipeline rank has the embedding, and the head."""
        return pp_rank == 0, pp_rank == self.layout.pp - 1

    def parameters(self, pp_rank: int) -> float:
        """What FSDP gathers on a rank of this pipeline rank."""
        (first, last), units = self.ends(pp_rank), self.units
        tables = (first or last) if self.config.model.tie_word_embeddings else first + last
        layers = sum(map(len, self.stages[pp_rank :: self.layout.pp]))
        return layers * units.block + tables * units.vocabulary + last * units.norm


def split_dim(name: str, shape: tuple[int, ...]) -> int | None:
    """The dimension of a parameter that tp splits."""
    row_parallel = ".o_proj." in name or ".down_proj." in name
    if "norm" in name or (row_parallel and len(shape) == 1):
        return None
    return int(row_parallel)


@lru_cache(maxsize=4096)
def units_of(shapes: Shapes, tp: int, tp_rank: int, shards: int) -> Units:
    sizes = {}
    for name, shape in shapes:
        local = list(shape)
        if (dim := split_dim(name, shape)) is not None:
            local[dim] = len(chunks(range(shape[dim]), tp)[tp_rank])
        sizes[name] = (local[0] + -local[0] % shards) * math.prod(local[1:])
    block = [size for name, size in sizes.items() if ".layers." in name]
    return Units(sum(block), sizes["model.embed_tokens.weight"], sizes["model.norm.weight"], max(block))


@lru_cache(maxsize=4096)
def _head_plan(query: int, kv: int, tp: int, sp: int, most_groups: int) -> HeadPlan:
    by_tp = Heads(range(query), query // kv).over_ranks(tp)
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
