"""What the model does to save memory. None of it changes the result."""

from dataclasses import dataclass
from itertools import pairwise

from ..parallel_state.layout import overlap

MOST_LOGITS = 2**30  # A tile of the loss has no more, since some kernels index with 32 bits.
LOSS_BANDS = 4  # The compiled softmax has one shape, so it takes a tile in this many bands, and skips empty ones.
MOST_GROUPS = 1023  # The grouped matmul takes no more experts.
MOST_SCORES = 2**26  # A band of the attention that runs on plain matmuls has no more.
CONVOLVED_VALUES = {"cuda": 2**26, "cpu": 2**18}  # A tile of a convolution fills a GPU, or suits a CPU's cache.
DELTA_CHUNK = 64  # The gated delta rule solves for this many tokens at once.


def delta_span(value_heads: int, device_type: str) -> int:
    """Returns the tokens that the plain gated delta rule holds at a time: for a CPU's cache, or to fill a GPU."""
    return DELTA_CHUNK * max(4, (2048 if device_type == "cuda" else 32) // value_heads)


def convolution_tile(channels: int, tile_values: int) -> int:
    """Returns the tokens that the convolution of a linear attention takes at a time. They outnumber its taps."""
    return max(DELTA_CHUNK, tile_values // channels)


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """The resolved `memory` section of the config, which documents each field. The defaults keep everything."""

    recompute_layers: int = 0
    keep_attention_layers: int = 0
    keep_inputs_every: int = 1
    head_groups: int = 1
    overlap_groups: bool = True
    tile_tokens: int = 0
    loss_tile_tokens: int = 4096
    offload_activations: bool = False
    offload_optimizer: bool = False
    reshard_weights_layers: int = 0
    reshard_gradients_layers: int = 0

    def segments(self, layers: range) -> list[range]:
        """Splits a stage's layers into runs of which only the first layer keeps its input."""
        bare = overlap(layers, range(self.keep_attention_layers, self.recompute_layers))
        starts = [layer for layer in layers if layer not in bare or bare.index(layer) % self.keep_inputs_every == 0]
        return [range(*ends) for ends in pairwise([*starts, layers.stop])]
