"""What softmax attention costs, following `models/attention`."""

import math

from ....models.memory import MOST_SCORES
from ..block import HeadCounts
from ..hardware import Hardware
from ..kernels import Kernels, attention_seconds
from ..model import LayerCounts
from ..work import FORWARD_SHARE
from .cost import MixerCost, Sizes

MULTIPROCESSORS = 132  # An H100 has this many.
SCORE_TENSORS = 5  # Attention by plain matmuls holds so many fp32 tensors of a tile's scores.
RING_COST = 0.05  # A ring slows attention by this: its calls are smaller, and each round waits for the slowest rank.


class SoftmaxCost(MixerCost):
    def saved_projecting(self, heads: HeadCounts) -> float:
        work, (q, kv, _) = self._work, self.on_tokens(heads)
        if not (norm := self._block.qk_norm):
            return 0
        normed, v = q + kv / 2, kv / 2  # A view keeps V alive too.
        if self._block.qk_norm_spans_heads and not work.compiled:  # No fused kernel has this norm.
            return (1 + self._wide) * normed + v
        return work.saved_by_norm(normed, norm) + v * (work.fuses_norms or self._wide == 1)

    def projecting(self, heads: HeadCounts, backward: bool) -> float:
        sizes = self.on_tokens(heads)
        rotating = 0 if self._work.compiled else 2 * self._wide * sizes.query
        if backward:
            return sizes.inputs + rotating
        return (sizes.query + sizes.kv / 2) * bool(self._block.qk_norm) + max(rotating, sizes.inputs)

    def kept(self, heads: HeadCounts) -> float:
        return self.on_heads(heads).out

    def backward(self, heads: HeadCounts) -> float:
        work, wide, ring, sizes = self._work, self._wide, self._work.layout.ring, self.on_heads(heads)
        kernel = self._in_kernel(heads, sizes)
        if ring == 1:
            return kernel
        if work.config.parallel.ring_mode == "p2p":
            stacked_and_visiting, in_transit, summed_gradients = 2, 3 * (ring > 2), 2 * wide
            keys = sizes.kv * (stacked_and_visiting + in_transit + summed_gradients)
        else:
            own, received_terms = 1 + wide, wide * (work.device != "cuda")
            keys = sizes.kv * (own + ring * (own + received_terms))
        # The kernel takes half of the tokens, beside the last call's results.
        return wide * sizes.query + keys + (kernel + self._results(heads, sizes)) / 2

    def _results(self, heads: HeadCounts, sizes: Sizes) -> float:
        """Returns what stays of one kernel call during the next."""
        return self._in_kernel(heads, sizes)

    def _in_kernel(self, heads: HeadCounts, sizes: Sizes) -> float:
        """Flash attention makes dk and dv by query head."""
        by_query_head = 2 * sizes.query * (heads.kv < heads.query and self._work.device == "cuda" and self._wide > 1)
        return sizes.inputs + by_query_head + self._workspace(heads, sizes)

    def _workspace(self, heads: HeadCounts, sizes: Sizes) -> float:
        work = self._work
        if work.device != "cuda":
            return 0
        if self._wide == 1:
            queries = self.lse(sizes) / 4  # Each has one fp32 number there.
            return SCORE_TENSORS * 4 * min(MOST_SCORES, queries * work.config.data.seq_len)
        # Flash attention sums dq in fp32. Deterministic, each multiprocessor that works on a head has a dq of its own.
        copies = math.ceil(MULTIPROCESSORS / heads.query) if work.config.train.deterministic else 1
        return self._wide * sizes.query * copies

    def on_the_ring(self, count: LayerCounts) -> float:
        work, block = self._work, self._block
        whole, grouped = (self.on_tokens(plan(block).exchanged).kv for plan in (work.overlapped, work.grouped))
        keys = work.spreading.ring_keys[block.layer.mixer.window]
        gradients = keys * (1 if work.config.parallel.ring_mode == "p2p" else self._wide)  # Gathered, they are fp32.
        sent = (count.whole * whole + count.with_attention * grouped) * (2 * keys + gradients)
        sent += grouped * (count.bare * (3 * keys + gradients) + work.replays(block) * keys)
        return (work.layout.ring - 1) * sent

    def seconds(self, count: LayerCounts, hardware: Hardware, kernels: Kernels) -> float:
        work, block, mixer, ring = self._work, self._block, self._block.layer.mixer, self._work.layout.ring
        kept = count.whole, work.overlapped(block).attended.query
        further_forward = FORWARD_SHARE * (count.bare + work.replays(block))
        recomputed = count.recomputed + further_forward, work.grouped(block).attended.query
        a_sample = sum(
            layers * attention_seconds(work.documents, mixer, kernels.attention, hardware, work.dtype, heads, ring)
            for layers, heads in (kept, recomputed)
            if layers
        )
        own_share = block.heads(1).attended.query / mixer.num_heads / ring
        return work.shape.rows * a_sample * own_share * (1 + RING_COST * (ring > 1))


class PluginCost(SoftmaxCost):
    """A mixer with a `mix` of its own is taken to cost what attention with as many heads does, which is coarse."""

    def on_the_ring(self, count: LayerCounts) -> float:
        heads = self._block.heads(1).exchanged
        return (1 - 1 / self._work.layout.ring) * self._all_to_all(count, heads, heads)
