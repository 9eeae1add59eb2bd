"""From `memory.mode` and the keys beside it to the options that a run uses."""

from dataclasses import replace
from typing import Any

from ...models.memory import MemoryOptions
from ...models.mixers.gated_delta import gated_deltas
from ...models.mixers.softmax import SoftmaxAttention, attentions
from ...parallel_state.errors import Refusal
from ..config.schema import Config
from .pipeline import stage_layers

# Keys that only recomputed layers use, and the value of each that asks for nothing.
NEED_RECOMPUTATION = {
    "keep_attention_layers": 0,
    "keep_inputs_every": 1,
    "head_groups": 1,
    "tile_tokens": 0,
    "offload_activations": False,
}
RESHARDING = "reshard_weights_layers", "reshard_gradients_layers"
LEAST_OVERLAPPED_TOKENS = 8192  # With fewer on a rank, a second group's launches cost what it hides.


def sp_overlap(config: Config, device_type: str) -> int:
    """Returns in how many groups the heads are exchanged, unless `memory` asks for more.

    A second group hides most of the all-to-all. It repeats tp's gathers, which at tp4 cost as much. It may also send
    K and V again, which is cheap in a node but not around a ring. In linear attention it repeats the walk from chunk
    to chunk, which takes longer than the all-to-all.
    """
    parallel, mixers = config.parallel, attentions(config.model.spec)
    if parallel.sp_overlap != "auto":
        return parallel.sp_overlap
    tokens, ranks = config.data.seq_len // (parallel.ring * parallel.sp), parallel.tp * parallel.sp
    suits = device_type == "cuda" and parallel.sp > 1 and parallel.tp <= 2 and tokens >= LEAST_OVERLAPPED_TOKENS

    def divides(mixer: SoftmaxAttention) -> bool:
        """Keys that are compressed once for all groups need not divide, unless they go around a ring."""
        kv_parts = 2 * ranks if parallel.ring > 1 else 1 if mixer.compresses else 2 * parallel.tp
        return mixer.num_heads % (2 * ranks) == mixer.kv_heads % kv_parts == 0

    return 2 if suits and all(map(divides, mixers)) and not gated_deltas(config.model.spec) else 1


def memory_options(config: Config, mode: str, device_type: str) -> MemoryOptions:
    """Returns the mode's options, changed by the keys that the config sets."""
    layers = config.model.num_hidden_layers
    words = {"all": layers, "max": _most_groups(config)}
    given = config.memory.model_dump(exclude={"mode"}, exclude_none=True)
    keys: dict[str, Any] = {key: words.get(value, value) for key, value in given.items()}
    # A pipeline's ranks hold few layers, and their micro-batches are many.
    reshards = keys.pop("reshard", mode != "fastest" and config.parallel.pp == 1)
    keys |= {key: min(keys.get(key, layers * reshards), layers) for key in RESHARDING}
    if keys.get("keep_inputs_every", 1) > 1:
        keys.setdefault("keep_attention_layers", 0)
    memory = replace(_modes(config, device_type)[mode], **keys)
    asking = [key for key, nothing in NEED_RECOMPUTATION.items() if keys.get(key, nothing) != nothing]
    if asking and keys.get("recompute_layers") == 0:
        raise Refusal(
            f"memory.{asking[0]}={getattr(config.memory, asking[0])} acts on recomputed layers, and "
            "memory.recompute_layers=0 leaves none. Remove one of the two."
        )
    recomputed, keeping = memory.recompute_layers, memory.keep_attention_layers
    if mode == "fastest":  # A key that needs recomputation turns on its cheapest form.
        recomputed = keys.get("recompute_layers", layers if asking else 0)
        keeping = keys.get("keep_attention_layers", layers)
    recomputed = min(recomputed, layers)
    memory = replace(memory, recompute_layers=recomputed, keep_attention_layers=min(keeping, recomputed))
    if memory.keep_inputs_every > 1 and all(len(memory.segments(run)) == len(run) for run in stage_layers(config)):
        raise Refusal(
            f"memory.keep_inputs_every={memory.keep_inputs_every} needs two recomputed layers in a row, in one stage, "
            "that do not keep attention's output. Remove it, or lower memory.keep_attention_layers."
        )
    return memory if recomputed else replace(memory, **NEED_RECOMPUTATION)


def _modes(config: Config, device_type: str) -> dict[str, MemoryOptions]:
    # Hundreds of tokens suit a CPU's cache; a GPU needs thousands to fill its matmuls.
    small, large, loss_tile = (4096, 16384, 4096) if device_type == "cuda" else (256, 1024, 512)
    layers = config.model.num_hidden_layers
    fastest = MemoryOptions(head_groups=sp_overlap(config, device_type), loss_tile_tokens=loss_tile)
    lean = replace(fastest, recompute_layers=layers, keep_attention_layers=layers, tile_tokens=large)
    smallest = replace(
        lean,
        keep_attention_layers=0,
        head_groups=_most_groups(config),
        overlap_groups=False,
        tile_tokens=small,
        loss_tile_tokens=small,
        offload_activations=True,
        offload_optimizer=True,
    )
    return {"fastest": fastest, "lean": lean, "smallest": smallest}


def _most_groups(config: Config) -> int:
    return max(layer.mixer.num_heads for layer in config.model.spec.kinds)
