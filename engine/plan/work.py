"""What one rank holds and works on, in tokens, heads and parameters. Memory, traffic and speed all start here."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from ...models.attention.heads import Heads, group_count
from ...models.memory import MemoryOptions
from ...parallel_state.layout import SHARD_AXES, Layout, chunks
from ..config.schema import Config
from .fit import BatchShape, stage_layers

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

NF4_BYTES = 36 / 64  # of a weight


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


class Part(NamedTuple):
    """Some of a model."""

    blocks: int = 0
    tables: int = 0  # the embedding and the head
    norms: int = 0  # the final one


class Units(NamedTuple):
    """Parameters of one tp rank, padded as FSDP pads them."""

    block: float
    vocabulary: float  # of the embedding, and as many of the head
    norm: float
    largest: float  # single parameter of a block

    def of(self, part: Part) -> float:
        return part.blocks * self.block + part.tables * self.vocabulary + part.norms * self.norm


class UnitShapes(NamedTuple):
    """Of a model with one block. 4-bit weights are in neither."""

    sharded: Shapes
    trained: Shapes


class Layers(NamedTuple):
    """How many of some layers are of each kind. They lie in this order."""

    with_attention: int  # recomputed, with attention's output kept
    bare: int  # recomputed from their input alone
    whole: int  # all activations kept


@dataclass(frozen=True)
class Work:
    config: Config
    layout: Layout
    memory: MemoryOptions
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
    def shapes(self) -> UnitShapes:
        model, lora = self.config.model.model_copy(update={"num_hidden_layers": 1}), self.config.lora
        whole = model.parameter_shapes()
        if not lora.rank:
            return UnitShapes(tuple(whole.items()), tuple(whole.items()))
        adapters, packed = model.adapter_shapes(lora.rank, lora.targets), self.packs and model.projection_shapes()
        sharded = {name: shape for name, shape in whole.items() if name not in (packed or ())} | adapters
        return UnitShapes(tuple(sharded.items()), tuple(adapters.items()))

    @cached_property
    def units(self) -> Units:
        """What FSDP shards and gathers, on tp rank 0, which has the most."""
        return units_of(self.shapes.sharded, self.layout.tp, 0, self.shards)

    @cached_property
    def trained(self) -> Units:
        """Those of `units` that have gradients, fp32 masters and moments."""
        return units_of(self.shapes.trained, self.layout.tp, 0, self.shards)

    @cached_property
    def adapted(self) -> frozenset[str]:
        """The linears with an adapter. If there are any, all else is frozen."""
        return frozenset(self.config.lora.targets if self.config.lora.rank else ())

    @property
    def packs(self) -> bool:
        return self.config.lora.quantize == "nf4"

    @cached_property
    def linears(self) -> float:
        """The weights of a block's seven linears, as a tp rank computes with them."""
        model, heads = self.config.model, self.heads(False).projected
        mlp = math.ceil(model.intermediate_size / self.layout.tp)
        return model.hidden_size * (2 * (heads.query + heads.kv) * model.head_size + 3 * mlp)

    def heads(self, recomputed: bool) -> HeadPlan:
        return self.in_groups(self.memory.head_groups if recomputed else 1)

    def in_groups(self, groups: int) -> HeadPlan:
        model = self.config.model
        return _head_plan(model.num_attention_heads, model.kv_heads, self.layout.tp, self.layout.sp, groups)

    @property
    def overlapped(self) -> HeadPlan:
        """As layers that keep their activations exchange them."""
        return self.in_groups(self.config.parallel.sp_overlap)

    def kinds(self, layers: range) -> Layers:
        keeps, recomputes = (
            min(max(limit - layers.start, 0), len(layers))
            for limit in (self.memory.keep_attention_layers, self.memory.recompute_layers)
        )
        return Layers(keeps, recomputes - keeps, len(layers) - recomputes)

    def tiles(self, tile_tokens: int) -> int:
        return math.ceil(self.tokens // self.layout.tp / max(1, tile_tokens // self.layout.tp)) if tile_tokens else 1

    def ends(self, pp_rank: int) -> tuple[bool, bool]:
        """Whether a pipeline rank has the embedding, and the head."""
        return pp_rank == 0, pp_rank == self.layout.pp - 1

    def part(self, pp_rank: int) -> Part:
        """What a pipeline rank holds."""
        first, last = self.ends(pp_rank)
        tables = (first or last) if self.config.model.tie_word_embeddings else first + last
        return Part(sum(map(len, self.stages[pp_rank :: self.layout.pp])), tables, last)


def split_dim(name: str, shape: tuple[int, ...]) -> int | None:
    """The dimension of a parameter that tp splits."""
    row_parallel = ".o_proj." in name or ".down_proj." in name
    if "norm" in name or (row_parallel and len(shape) == 1) or (".lora_B." if row_parallel else ".lora_A.") in name:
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
    return Units(sum(block), sizes.get("model.embed_tokens.weight", 0), sizes.get("model.norm.weight", 0), max(block))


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
