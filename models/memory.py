"""What the model does to save memory. None of it changes the result."""

from dataclasses import dataclass

MOST_LOGITS = 2**30  # A tile of the loss has no more, since some kernels index with 32 bits.
MOST_SCORES = 2**26  # A band of the attention that runs on plain matmuls has no more.


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """The resolved `memory` section of the config, which documents each field. The defaults keep everything."""

    recompute_layers: int = 0
    keep_attention_layers: int = 0
    head_groups: int = 1
    overlap_groups: bool = True
    tile_tokens: int = 0
    loss_tile_tokens: int = 4096
    offload_activations: bool = False
    offload_optimizer: bool = False
    reshard: bool = False
