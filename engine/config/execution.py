"""The `parallel`, `memory` and `kernels` sections, which say how a step is computed."""

from typing import Literal

from pydantic import (
    NonNegativeInt,
    PositiveInt,
)

from ...models.settings import Settings
from ...parallel_state.layout import Layout
from .numbers import Length

Layers = NonNegativeInt | Literal["all"]


class ParallelConfig(Settings):
    """The layout. It changes speed and memory, never the result. The ranks that remain are data-parallel."""

    tp: PositiveInt = 1
    """Tensor parallelism: splits the linears and the vocabulary."""
    sp: PositiveInt = 1
    """Ulysses sequence parallelism: splits the tokens, and the heads inside attention."""
    sp_overlap: PositiveInt | Literal["auto"] = "auto"
    """Split the all-to-all into this many groups of heads, to overlap it with compute. `auto` is 1 or 2."""
    ring: PositiveInt = 1
    """Ring attention: splits the tokens inside attention too."""
    ring_mode: Literal["p2p", "all_gather"] = "p2p"
    """Pass K and V around the ring, or gather them all at once."""
    by_document: bool | Literal["auto"] = "auto"
    """Under sp and the ring, spread a document only over the ranks that it needs. `auto` does so if the model can."""
    pp: PositiveInt = 1
    """Pipeline parallelism: splits the layers."""
    pp_interleave: PositiveInt = 1
    """Stages on each pipeline rank. 1 runs the 1F1B schedule; more, the interleaved one, whose bubble is smaller."""
    pp_layers: list[NonNegativeInt] | None = None
    """The layers in each of the `pp × pp_interleave` stages. Default: equal work on each rank, counting the head."""
    ep: PositiveInt = 1
    """Expert parallelism: splits the experts. It needs no extra ranks, and must divide dp × ring × sp × tp."""
    replicas: PositiveInt = 1
    """Hybrid sharding: the number of copies of the sharded weights, which exchange only gradients."""

    def layout(self, world_size: int) -> Layout:
        return Layout.for_world(world_size, **self.model_dump(include={"tp", "sp", "ring", "pp", "ep", "replicas"}))


class MemoryConfig(Settings):
    """Ways to trade time for memory, which do not change the result. A key left at null follows the mode."""

    mode: Literal["auto", "fastest", "lean", "smallest"] = "auto"
    """`fastest` keeps all activations; `lean` recomputes all but attention; `smallest` uses every saving."""
    recompute_layers: Layers | None = None
    """How many layers, from the first, recompute their activations in the backward pass."""
    keep_attention_layers: Layers | None = None
    """How many of those keep attention's output, and so skip its quadratic forward pass."""
    keep_inputs_every: PositiveInt | None = None
    """Of the layers that recompute attention too, one in this many keeps its input. The others' are recomputed."""
    head_groups: PositiveInt | Literal["max"] | None = None
    """Recomputed layers run attention in this many groups of heads. `max` is one head a rank."""
    overlap_groups: bool | None = None
    """Exchange the next group of heads while this one computes, at the price of its buffers."""
    tile_tokens: Length | Literal[0] | None = None
    """Recomputed layers run norms, projections and the MLP on this many tokens at a time. 0 is all at once."""
    loss_tile_tokens: Length | None = None
    """The loss holds the logits of this many tokens at a time."""
    reshard: bool | None = None
    """Gather weights and reduce gradients in each micro-batch, as ZeRO-3 does. Otherwise that is done once a step."""
    reshard_weights_layers: Layers | None = None
    """How many layers, from the last, gather their weights for each pass. That saves 2 bytes a parameter in bf16."""
    reshard_gradients_layers: Layers | None = None
    """How many layers, from the last, reduce their gradients in each micro-batch. That saves 4 bytes a parameter."""
    offload_activations: bool | None = None
    """Keep the saved activations of recomputed layers in pinned host memory."""
    offload_optimizer: bool | None = None
    """Keep the optimizer's state in pinned host memory."""


class KernelsConfig(Settings):
    """Which libraries compute. On a GPU each choice is first tested against a plain reference."""

    attention: Literal["auto", "flash4", "flash3", "cudnn", "flash2", "torch", "cpu", "matmuls"] = "auto"
    """`auto` is the fastest that is installed and can run the model. `torch` is torch's own flash kernel."""
    linear_attention: Literal["auto", "fla", "torch"] = "auto"
    """The gated delta rule. `auto` is flash-linear-attention where it can run. `torch` runs anywhere, slowly."""
    fp8: Literal["off", "auto", "transformer_engine", "torchao", "emulated"] = "off"
    """The blocks' matmuls in FP8. `auto` prefers Transformer Engine. `emulated` rounds alike on any device, slowly."""
    adam: Literal["torch", "apex"] = "torch"
    """The library for fused AdamW. A checkpoint of either resumes with the other."""
    norm: Literal["torch", "apex"] = "torch"
    """The library for RMSNorm."""
