"""What gated delta attention costs, following `models/delta` and the source of flash-linear-attention."""

import math
from typing import NamedTuple, cast

from ....models.memory import CONVOLVED_VALUES, DELTA_CHUNK, convolution_tile, delta_span
from ....models.mixers.gated_delta import GatedDelta
from ..block import HeadCounts, HeadPlan
from ..hardware import Hardware
from ..kernels import Kernels, possible_linear_kernels
from ..model import LayerCounts
from ..work import FORWARD_SHARE
from .cost import MixerCost


class _Speed(NamedTuple):
    """A call takes the longer of its arithmetic and its walk from chunk to chunk, forward and backward."""

    efficiency: float  # It reaches this share of the peak, counting the FLOPs of the rule token by token.
    chunk_s: float


# All of these are assumed. On a GPU, plain PyTorch launches about twelve kernels for a chunk.
SPEEDS = {"fla": _Speed(0.05, 4.5e-6), "torch": _Speed(0.1, 1e-4)}
CONVOLUTION_PASSES = {True: (2, 5), False: (40, 110)}  # They are forward's and backward's, compiled or not.
CONVOLUTION_TENSORS = {True: 2, False: 8}  # So many fp32 tensors of a tile are live in its backward pass.
SPAN_TENSORS = 26  # A span of the plain kernel has as many bytes as so many fp32 copies of its values, and its states.
GATE_TENSORS = 4  # So many fp32 numbers are kept for each token and value head.


class GatedDeltaCost(MixerCost):
    """On a ring, memory is that of the last rank. All its tokens continue a document, so all its values are widened."""

    part, keeps_output = "linear attention", False

    @property
    def _mixer(self) -> GatedDelta:
        return cast(GatedDelta, self._block.layer.mixer)

    @property
    def _tokens(self) -> int:
        return self._work.tokens * self._work.layout.sp

    @property
    def _value_dim(self) -> int:
        """Returns the width of a value, as the kernel gets it."""
        return self._mixer.value_dim + self._mixer.key_dim * (self._work.layout.ring > 1)

    def _channel(self, heads: HeadCounts) -> float:
        """Returns the bytes of one channel in every value head."""
        return self._tokens * heads.query * self._mixer.values_per_key * self._work.value_bytes

    def _kernel_inputs(self, heads: HeadCounts) -> float:
        return self._channel(heads) * (2 * self._mixer.key_dim / self._mixer.values_per_key + self._value_dim)

    def kept(self, heads: HeadCounts) -> float:
        """The memory of `kernels.linear_attention: auto` is the larger of the two kernels'."""
        by_kernel = max(self._kept_by(kernel, heads) for kernel in self._kernels)
        widened_output = self._value_dim * (self._work.layout.ring > 1)
        gates = GATE_TENSORS * self._wide
        return self._kernel_inputs(heads) + by_kernel + self._channel(heads) * (gates + widened_output)

    def backward(self, heads: HeadCounts) -> float:
        work, channels, inputs = self._work, heads.query * sum(self._mixer.sections), self.on_heads(heads).inputs
        # On a ring, the widened output has made way for its gradient.
        in_kernel = self._kernel_inputs(heads) + max(self._backward_of(kernel, heads) for kernel in self._kernels)
        most_values = CONVOLVED_VALUES["cpu" if work.device == "cpu" else "cuda"]
        tile = min(self._tokens, convolution_tile(int(channels), most_values))
        # By then, what was kept for the kernel is gone.
        in_convolution = 2 * inputs + CONVOLUTION_TENSORS[work.compiled] * 4 * tile * channels - self.kept(heads)
        return max(in_kernel, in_convolution)

    @property
    def _kernels(self) -> list[str]:
        return possible_linear_kernels(self._work.config, self._work.device)

    def _span(self, heads: HeadCounts) -> int:
        span = delta_span(int(heads.query * self._mixer.values_per_key), self._work.device)
        return min(span, self._tokens + -self._tokens % DELTA_CHUNK)

    def _kept_by(self, kernel: str, heads: HeadCounts) -> float:
        """One keeps each chunk's triangular system, and the other each span's first state."""
        states = self._wide * self._mixer.key_dim * self._value_dim / self._span(heads)
        return self._channel(heads) * (DELTA_CHUNK if kernel == "fla" else states)

    def _backward_of(self, kernel: str, heads: HeadCounts) -> float:
        """Returns what a kernel needs besides its results. A trace sees nothing of that."""
        key, value = self._mixer.key_dim, self._value_dim
        states = 2 * key * value / DELTA_CHUNK  # Each chunk has a state and its gradient.
        if kernel == "fla":  # It holds w, dq and dk by value head, and u, the new values and their gradient.
            return self._channel(heads) * (3 * key + 3 * value + states)
        a_span = self._channel(heads) * self._wide * self._span(heads) / self._tokens
        return a_span * (SPAN_TENSORS * (key + value) / 2 + states) * (self._work.device != "fake")

    def saved_gating(self, out: float) -> float:
        """The norm saves its share, and plain code also its result and the activated gate."""
        by_norm = self._work.saved_by_norm(out, self._mixer.norm) - out
        return by_norm + out * (1 if self._work.compiled else 3)

    def gating_backward(self, out: float) -> float:
        """A plain norm's backward pass has four fp32 tensors, beside the gate's gradient and in place of three."""
        return super().gating_backward(out) if self._work.fuses_norms else (4 * self._wide + 1 - 3) * out

    def projection_calls(self) -> int:
        """The linears of the decay and the step stay out of FP8."""
        return 1 + (self._work.config.kernels.fp8 != "off")

    def on_the_ring(self, count: LayerCounts) -> float:
        """Each pass, in either direction, sends every other rank a tail and a map for each slot."""
        work, mixer, layout = self._work, self._mixer, self._work.layout
        tail = (mixer.taps - 1) * sum(mixer.sections) * work.value_bytes
        state_map = 4 * mixer.values_per_key * mixer.key_dim * (mixer.value_dim + mixer.key_dim)
        passes = count.total + self._forward_passes(count)
        heads = mixer.num_heads / (layout.tp * layout.sp)
        return (layout.ring - 1) * passes * work.spreading.ring_slots * heads * (tail + state_map)

    def _forward_passes(self, count: LayerCounts) -> int:
        """Even a layer that keeps its output runs forward again."""
        return count.total + count.recomputed + count.bare + self._work.replays(self._block)

    def seconds(self, count: LayerCounts, hardware: Hardware, kernels: Kernels) -> float:
        work, block, kernel = self._work, self._block, kernels.linear_attention or "torch"
        forward_passes, speed = self._forward_passes(count), SPEEDS[kernel]
        heads = block.heads(1).attended
        flops = self._mixer.flops(self._tokens) * heads.query / self._mixer.num_heads
        rate = speed.efficiency * hardware.peak_flops(work.dtype if kernel == "fla" else "fp32")
        arithmetic = flops * self._value_dim / self._mixer.value_dim / rate
        # Only flash-linear-attention takes a call's documents side by side.
        in_a_row = min(self._tokens, work.documents.mean_longest) if kernel == "fla" else self._tokens

        def a_layer(plan: HeadPlan) -> float:
            return max(arithmetic, plan.groups * math.ceil(in_a_row / DELTA_CHUNK) * speed.chunk_s)

        recomputed = count.recomputed + FORWARD_SHARE * (forward_passes - count.total)
        forward, backward = CONVOLUTION_PASSES[work.compiled]
        moved = (forward * forward_passes + backward * count.total) * self.on_heads(heads).inputs
        in_kernel = count.whole * a_layer(work.overlapped(block)) + recomputed * a_layer(work.grouped(block))
        return in_kernel + moved / hardware.memory_bytes_per_s
