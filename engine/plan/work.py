"""What one rank holds and works on, in tokens, heads and parameters. Memory, traffic and speed all start here."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...models.memory import MemoryOptions
from ...models.settings import ByValue
from ...models.spec import ModelSpec, Param
from ...parallel_state.layout import SHARD_AXES, Layout
from ..config.schema import Config
from .block import BlockWork, HeadPlan, Sharding, Size, block_work, size_of
from .fit import BatchShape, stage_layers

NF4_BYTES = 36 / 64  # of a weight


class Layers(NamedTuple):
    """How many of some layers keep what for their backward pass. They lie in this order."""

    with_attention: int  # recomputed, with attention's output kept
    bare: int  # recomputed from their input alone
    whole: int  # all activations kept

    @property
    def recomputed(self) -> int:
        return self.with_attention + self.bare

    @property
    def total(self) -> int:
        return self.recomputed + self.whole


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
    def spec(self) -> ModelSpec:
        return self.config.model.spec

    @cached_property
    def sharding(self) -> Sharding:
        config, layout = self.config, self.layout
        return Sharding(config.lora.adapters, ByValue(config.optimizer), layout.tp, layout.sp, self.shards)

    @property
    def adapted(self) -> bool:
        """If so, all but the adapters is frozen."""
        return self.config.lora.rank > 0

    @property
    def packs(self) -> bool:
        return self.config.lora.quantize == "nf4"

    @cached_property
    def blocks(self) -> dict[BlockWork, list[int]]:
        """Each kind of layer, and its places."""
        hidden = self.spec.hidden_size
        return {block_work(layer, hidden, self.sharding): places for layer, places in self.spec.kinds.items()}

    def block(self, index: int) -> BlockWork:
        return next(block for block, places in self.blocks.items() if index in places)

    def count(self, layers: range | None = None) -> Iterator[tuple[BlockWork, Layers]]:
        """Of each kind, among some layers or all."""
        layers = range(len(self.spec.layers)) if layers is None else layers
        limits = 0, self.memory.keep_attention_layers, self.memory.recompute_layers, layers.stop
        for block, places in self.blocks.items():
            start, keeps, recomputes, stop = (
                bisect_left(places, min(max(limit, layers.start), layers.stop)) for limit in limits
            )
            yield block, Layers(keeps - start, recomputes - keeps, stop - recomputes)

    @cached_property
    def ends(self) -> tuple[Param, Param]:
        """The embedding or the head, and the final norm."""
        storage, spec = "frozen" if self.adapted else "trained", self.spec
        return spec.table._replace(storage=storage), spec.norm.param(spec.hidden_size)._replace(storage=storage)

    @cached_property
    def table(self) -> Size:
        return size_of(self.ends[0], self.sharding)

    def size(self, layers: range) -> Size:
        return sum((block.size * count.total for block, count in self.count(layers)), Size())

    def held(self, pp_rank: int) -> Size:
        """All of a pipeline rank's weights."""
        first, last = pp_rank == 0, pp_rank == self.layout.pp - 1
        tables = (first or last) if self.spec.tied else first + last
        ends = self.table * tables + size_of(self.ends[1], self.sharding) * last
        return sum(map(self.size, self.stages[pp_rank :: self.layout.pp]), ends)

    def grouped(self, block: BlockWork) -> HeadPlan:
        """As recomputed layers exchange their heads."""
        return block.heads(self.memory.head_groups)

    def overlapped(self, block: BlockWork) -> HeadPlan:
        """As layers that keep their activations exchange them."""
        return block.heads(self.config.parallel.sp_overlap)

    @property
    def head_groups(self) -> int:
        """In the first layers."""
        plan = self.grouped if self.memory.recompute_layers else self.overlapped
        return max(plan(block).groups for block in self.blocks)

    def tiles(self, tile_tokens: int) -> int:
        return math.ceil(self.tokens // self.layout.tp / max(1, tile_tokens // self.layout.tp)) if tile_tokens else 1
