"""What latent attention costs beyond softmax attention, following `models/attention/latent.py`."""

from typing import cast

from ....models.mixers.latent import LATENT_NORM, LatentAttention
from ..block import HeadCounts
from ..hardware import Hardware
from ..kernels import Kernels
from ..model import LayerCounts
from .cost import Sizes
from .softmax import SoftmaxCost

# An expansion writes each head's key and value, and reads and writes them once more to join or pad them.
EXPANDING_PASSES = 3


class LatentCost(SoftmaxCost):
    @property
    def _mixer(self) -> LatentAttention:
        return cast(LatentAttention, self._block.layer.mixer)

    def _of_a_tp_rank(self, width: int) -> float:
        return width * self._feature / self._work.layout.tp

    @property
    def gathered(self) -> float:
        return self._of_a_tp_rank(self._block.input_widths[1])

    @property
    def compressed(self) -> float:
        return self._of_a_tp_rank(self._block.mixer_in.inputs) + self.gathered

    def saved_compressing(self) -> float:
        latents = self._of_a_tp_rank((self._mixer.q_rank or 0) + self._mixer.kv_rank)
        return self._work.saved_by_norm(latents, LATENT_NORM) + self._of_a_tp_rank(self._block.mixer_in.inputs)

    def _results(self, heads: HeadCounts, sizes: Sizes) -> float:
        return sizes.inputs

    def _in_kernel(self, heads: HeadCounts, sizes: Sizes) -> float:
        """A call has every head's key and value, and their gradients. Padded values need a padded output too."""
        query, out = sizes.query, sizes.out
        if self._work.narrow_values:
            values = out * (1 + self._mixer.unrotated_dim / self._mixer.head_dim) + out
        else:
            values = 2 * query + 2 * query * (out < query)
        keys = 2 * query
        return query + keys + values + self._workspace(heads, sizes)

    def seconds(self, count: LayerCounts, hardware: Hardware, kernels: Kernels) -> float:
        """On a ring, each of a rank's two chunks expands the keys that it sees: about half of the sequence."""
        work, mixer, ring = self._work, self._mixer, self._work.layout.ring
        padding = 1 if kernels.narrow_values else 2 * mixer.qk_dim / (mixer.query_dim + mixer.head_dim)
        keys = work.tokens * work.layout.sp * (ring + 1 / 2 if ring > 1 else 1)
        values = keys * self._block.heads(1).attended.query * (mixer.unrotated_dim + mixer.head_dim)
        expansions = 2 * count.total + count.bare + work.replays(self._block)
        # The backward pass has two more matmuls, and joins the gradients that they take.
        matmuls, passes = expansions + 2 * count.total, EXPANDING_PASSES * (expansions + count.total)
        expanding = matmuls * 2 * values * mixer.kv_rank / hardware.matmul_flops(work.dtype)
        expanding += passes * values * work.value_bytes / hardware.memory_bytes_per_s
        return padding * super().seconds(count, hardware, kernels) + expanding
