"""What a whole model puts on a rank. Of a search's many plans, those that shard alike share one of these."""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

from ...models.adapters import adapted
from ...models.spec import EMBEDDING, FINAL_NORM, ModelSpec
from .block import BlockWork, Footprint, Sharding, mean_size_of, replicated_values, size_of


class LayerCounts(NamedTuple):
    """How many of some layers keep what for their backward pass. They lie in this order."""

    with_attention: int  # These are recomputed, but keep attention's output.
    bare: int  # These are recomputed from their input alone.
    whole: int  # These keep all their activations.

    @property
    def recomputed(self) -> int:
        return self.with_attention + self.bare

    @property
    def total(self) -> int:
        return self.recomputed + self.whole


class BlockCollectives(NamedTuple):
    """FSDP makes so many collectives to gather all blocks once, and to reduce them once."""

    gathers: int
    reductions: int
    reducing_layers: int  # Each of these then has one all-reduce between the replicas.


class ModelWork:
    def __init__(self, spec: ModelSpec, sharding: Sharding) -> None:
        kinds = {layer: BlockWork(layer, spec.hidden_size, sharding) for layer in spec.kinds}
        self.sharding = sharding
        self.places = {kinds[layer]: places for layer, places in spec.kinds.items()}
        self.blocks = [kinds[layer] for layer in spec.layers]
        table, norm = adapted({name: spec.params[name] for name in (EMBEDDING, FINAL_NORM)}, sharding.adapters).values()
        self.table, self.final_norm = size_of(table, sharding), size_of(norm, sharding)  # The head is a table too.
        self.mean_table = mean_size_of(table, sharding)
        self.replicated = replicated_values(norm) + sum(block.replicated for block in self.blocks)
        self.block_collectives = BlockCollectives(
            gathers=sum(block.gathers for block in self.blocks),
            reductions=sum(block.reductions for block in self.blocks),
            reducing_layers=sum(block.reductions > 0 for block in self.blocks),
        )

    @lru_cache(maxsize=8192)  # noqa: B019 (these objects are cached themselves)
    def size(self, layers: range) -> Footprint:
        return sum((block.size * count.total for block, count in self.count(layers, 0, 0)), Footprint())

    def mean_size(self, layers: range) -> Footprint:
        """Returns the mean of the tp ranks."""
        return sum((block.mean_size * count.total for block, count in self.count(layers, 0, 0)), Footprint())

    @lru_cache(maxsize=8192)  # noqa: B019
    def count(self, layers: range, keeping: int, recomputed: int) -> tuple[tuple[BlockWork, LayerCounts], ...]:
        limits = [min(max(limit, layers.start), layers.stop) for limit in (0, keeping, recomputed, layers.stop)]
        edges = {block: [bisect_left(places, limit) for limit in limits] for block, places in self.places.items()}
        return tuple((block, LayerCounts(b - a, c - b, d - c)) for block, (a, b, c, d) in edges.items())


model_work = lru_cache(maxsize=1024)(ModelWork)
