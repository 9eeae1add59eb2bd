"""What one rank holds and works on, in tokens, heads and parameters. Memory, traffic and speed all start here."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from ...models.ffn.experts import experts_in
from ...models.memory import MemoryOptions
from ...models.settings import ByValue
from ...models.spec import ModelSpec, Norm
from ...parallel_state.layout import SHARD_AXES, Layout, overlap
from ..config.schema import Config
from ..optim.matrix import MatrixOptimizer
from .block import BlockWork, Footprint, HeadPlan, Sharding
from .documents import Documents
from .fit import BatchShape
from .matrices import MatrixWork, matrix_work
from .memory import sp_overlap
from .model import LayerCounts, ModelWork, model_work
from .pipeline import stage_layers
from .spreading import Spreading, spreading

NF4_BYTES = 36 / 64  # A packed weight takes this many.
FORWARD_SHARE = 1 / 3  # The forward pass is this much of the arithmetic.


@dataclass(frozen=True, kw_only=True)
class Work:
    config: Config
    layout: Layout
    memory: MemoryOptions
    value_bytes: int
    device: str = "cuda"  # It may be `cpu`, or `fake`, which runs the CPU's code but offloads as a GPU does.
    compiled: bool = False
    sampled: Documents | None = None
    narrow_values: bool = False  # Whatever is installed, attention takes values that are narrower than its keys.
    at_best: bool = False  # Documents are not placed, and so cost neither traffic nor waiting.
    of_experts: bool = False  # Its weights and shards are then those of the routed experts, and not of the rest.

    @cached_property
    def pools(self) -> list["Work"]:
        """Returns a view for each set of weights that FSDP shards over other ranks."""
        return [self, replace(self, of_experts=True)] if experts_in(self.spec) else [self]

    @cached_property
    def documents(self) -> Documents:
        return self.sampled or Documents.whole(self.config.data.seq_len)

    @cached_property
    def spreading(self) -> Spreading:
        return spreading(self.config, self.layout, self.shape, self.documents, self.at_best)

    @property
    def dtype(self) -> str:
        return "bf16" if self.value_bytes == 2 else "fp32"

    @property
    def widening(self) -> float:
        """An fp32 copy is this many times as large as a tensor in the run's dtype."""
        return 4 / self.value_bytes

    @cached_property
    def shape(self) -> BatchShape:
        return BatchShape.of(self.config, self.layout)

    @cached_property
    def tokens(self) -> int:
        """Counts a micro-batch's tokens on one tp group."""
        return self.shape.tokens // (self.layout.ring * self.layout.sp)

    @cached_property
    def stream_bytes(self) -> int:
        """Returns a rank's share of the residual stream."""
        return self.tokens // self.layout.tp * self.config.model.hidden_size * self.value_bytes

    @cached_property
    def shards(self) -> int:
        return self.layout.expert_shards if self.of_experts else self.layout.size(*SHARD_AXES)

    @cached_property
    def stages(self) -> list[range]:
        return stage_layers(self.config)

    @cached_property
    def spec(self) -> ModelSpec:
        return self.config.model.spec

    @cached_property
    def model(self) -> ModelWork:
        config, layout, ep = self.config, self.layout, self.layout.ep if self.of_experts else None
        sharding = Sharding(config.lora.adapters, ByValue(config.optimizer), layout.tp, layout.sp, self.shards, ep)
        return model_work(self.spec, sharding)

    @property
    def adapted(self) -> bool:
        """With adapters, everything else is frozen."""
        return self.config.lora.rank > 0

    @property
    def packs(self) -> bool:
        return self.config.lora.quantize == "nf4"

    @property
    def casts_to_fp8(self) -> bool:
        """A rehearsal on fake tensors leaves FP8 out."""
        return self.config.kernels.fp8 != "off" and self.device != "fake"

    @property
    def holds_sent(self) -> bool:
        """A real collective holds what it sends until it is waited for. A fake one lets go at once."""
        return self.device != "fake"

    @property
    def fuses_norms(self) -> bool:
        return self.compiled or self.device == "cuda"

    def saved_by_norm(self, size: float, norm: Norm) -> float:
        """Fused, a norm saves its input. Otherwise it saves that and the scaled input, both in fp32."""
        wide = size * self.widening
        if self.fuses_norms:
            return wide if norm.unit_offset and not self.compiled else size
        return wide * (1 if self.adapted else 2)

    def count(self, layers: range | None = None) -> tuple[tuple[BlockWork, LayerCounts], ...]:
        """Counts the layers of each kind, among `layers` or among all."""
        layers = range(len(self.spec.layers)) if layers is None else layers
        return self.model.count(layers, self.memory.keep_attention_layers, self.memory.recompute_layers)

    def held(self, pp_rank: int, last_layers: int | None = None) -> Footprint:
        """Returns a pipeline rank's weights: all, or those of the model's `last_layers` and the tables with them."""
        first, last = pp_rank == 0, pp_rank == self.layout.pp - 1
        tables = (first or last) if self.spec.tied else first + last
        among = self.last(len(self.spec.layers) if last_layers is None else last_layers)
        layers = tuple(overlap(stage, among) for stage in self.stages[pp_rank :: self.layout.pp])
        held = _footprint(self.model, layers, tables * bool(among), last and bool(among))
        if last_layers is None and (owned := self.matrices(pp_rank)).state:
            return held + Footprint(state=owned.state, pinned_state_bytes=owned.pinned_state_bytes)
        return held

    def matrices(self, pp_rank: int) -> MatrixWork:
        return matrix_work(self.model, self.layout, tuple(self.stages[pp_rank :: self.layout.pp]), self.device != "cpu")

    @property
    def matrix_dtype(self) -> str:
        """Returns the dtype in which whole matrices travel and are worked on."""
        optimizer = self.config.optimizer
        return "fp32" if isinstance(optimizer, MatrixOptimizer) and optimizer.in_fp32 else self.dtype

    @property
    def matrix_bytes(self) -> int:
        return 2 if self.matrix_dtype == "bf16" else 4

    def last(self, count: int) -> range:
        return range(len(self.spec.layers) - count, len(self.spec.layers))

    @cached_property
    def replayed(self) -> list[int]:
        """Lists the layers that run forward once more, since the next one does not keep its input."""
        stages = self.stages if self.memory.keep_inputs_every > 1 else []
        return [layer for stage in stages for segment in self.memory.segments(stage) for layer in segment[:-1]]

    def replays(self, block: BlockWork) -> int:
        return sum(self.model.blocks[layer] is block for layer in self.replayed)

    @cached_property
    def sp_overlap(self) -> int:
        return sp_overlap(self.config, self.device)

    def grouped(self, block: BlockWork) -> HeadPlan:
        """Tells how recomputed layers exchange their heads."""
        return block.heads(self.memory.head_groups)

    def overlapped(self, block: BlockWork) -> HeadPlan:
        """Tells how layers that keep their activations exchange their heads."""
        return block.heads(self.sp_overlap)

    @property
    def head_groups(self) -> int:
        """Counts the groups of heads in the first layers."""
        plan = self.grouped if self.memory.recompute_layers else self.overlapped
        return max(plan(block).groups for block in self.model.places)

    def tiles(self, tile_tokens: int) -> int:
        return math.ceil(self.tokens // self.layout.tp / max(1, tile_tokens // self.layout.tp)) if tile_tokens else 1


@lru_cache(maxsize=8192)
def _footprint(model: ModelWork, stages: tuple[range, ...], tables: int, final_norm: bool) -> Footprint:
    return sum(map(model.size, stages), model.table * tables + model.final_norm * final_norm)
