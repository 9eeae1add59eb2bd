"""The bytes of activations in one block and in the loss, following the order in which the model's tensors die."""

import math
from functools import cached_property

from ...models.memory import LOSS_BANDS, MOST_LOGITS, MOST_SCORES
from .block import BlockWork, HeadCounts, Linears
from .experts import ExpertWork
from .work import NF4_BYTES, Work

MULTIPROCESSORS = 132  # An H100 has this many.


class _Stream:
    """The sizes that follow from the residual stream alone."""

    def __init__(self, work: Work) -> None:
        self._work, self._x, tp = work, work.stream_bytes, work.layout.tp
        self._wide = 4 / work.value_bytes  # An fp32 copy is this many times as large as the original.
        self._gathered = self._x * tp if tp > 1 else 0
        # Gloo's reduce-scatter receives every term before it sums them.
        self._scattered = self._gathered * (1 if work.device == "cuda" else 2)
        # A CPU's matmul cannot sum in a wider type, so each value of a weight's gradient first takes this many bytes.
        self._product = work.value_bytes * (self._wide > 1 and work.device != "cuda")


class EndActivations(_Stream):
    """The activations of the head and of the embedding."""

    def loss(self) -> float:
        """Counts the loss's tensors, with the last block's output and its gradient."""
        work, model = self._work, self._work.config.model
        vocabulary = math.ceil(model.vocab_size / work.layout.tp)
        tiles = work.tiles(min(work.memory.loss_tile_tokens, MOST_LOGITS // (vocabulary + 128)))
        logits = work.tokens / tiles * (vocabulary + 64) * work.value_bytes
        held = (
            2 * self._x
            + logits * (2 if work.spec.logit_softcap else 1)
            + (5 * self._x + self._gathered + self._scattered) / tiles
        )
        widened = logits / LOSS_BANDS * self._wide * (self._wide > 1 and not work.compiled)
        return held + max(widened, self._product * work.model.table.trained)

    def lookup(self) -> float:
        """Counts the stream's gradient, and that of all of a tp group's tokens in the run's dtype and in fp32."""
        rows = self._x * self._work.layout.tp
        return self._x + self._gathered + max(self._gathered, rows * self._wide * (self._wide > 1))


class Activations(_Stream):
    def __init__(self, work: Work, block: BlockWork) -> None:
        super().__init__(work)
        self._block, self._layer, hidden = block, block.layer, work.spec.hidden_size
        self._ungrouped, self._grouped = block.heads(1), work.grouped(block)
        feature = work.tokens * work.value_bytes
        self._head = feature * block.layer.mixer.head_dim
        self._ffn_in, self._ffn_out = feature * block.ffn_in.features, feature * block.ffn_out.features
        self._weight_bytes = hidden * work.value_bytes  # Each feature of a linear takes this much.
        self._fused_norm = work.compiled or work.device == "cuda"
        self._low_rank = self._x * work.config.lora.rank / hidden  # It lies between an adapter's matrices.
        # An FP8 copy takes this share of its original. A rehearsal on fake tensors leaves FP8 out.
        self._fp8 = (work.config.kernels.fp8 != "off" and work.device != "fake") / work.value_bytes
        self._saves_fp8 = bool(self._fp8) and not work.adapted
        self._experts = (
            [ExpertWork(work, block, block.experts, each) for each in (False, True)] if block.experts else []
        )
        self._mixed_copy = feature * block.mixer_out.features * self._saves_fp8  # The mixer keeps the original.

    @cached_property
    def saved_whole(self) -> float:
        """Counts what a block saves if it is not recomputed."""
        heads, overlapped = self._ungrouped, self._work.overlapped(self._block)
        q, kv = self._on_heads(heads.attended)
        kv *= overlapped.exchanged.kv / heads.exchanged.kv  # Groups that split a KV head each keep it.
        exchanged = self._on_tokens(heads.projected)[0] if self._work.layout.sp > 1 and not self._saves_fp8 else 0
        # Each further group casts the normalised stream anew.
        casts = (overlapped.groups - 1) * self._x * self._fp8 * (self._saves_fp8 and self._work.layout.tp == 1)
        attention = 2 * q + 2 * kv + self._lse(q) + exchanged + casts
        return self._saved_before(heads.projected) + attention + self._saved_after() + self._routed(0)

    def saved_recomputed(self, with_attention: bool) -> float:
        out = self._on_tokens(self._grouped.projected)[0]
        return self._x + (out + self._lse(out)) * with_attention

    @cached_property
    def backward_whole(self) -> float:
        """Returns the most that a block needs, beyond its weights, their gradients and what others have saved."""
        heads = self._ungrouped
        q, kv = self._on_heads(heads.attended)
        before = self._saved_before(heads.projected) + self._x
        below_mlp = self.saved_whole - self._saved_after() - self._routed(0)
        incoming = q if self._work.layout.sp > 1 else 0
        in_attention = 3 * q + 2 * kv + self._lse(q) + incoming + self._attention_backward(q, kv)
        in_experts = self.saved_whole + self._x + self._experts[0].in_backward() if self._experts else 0
        return max(in_experts, below_mlp + self._after_backward(1), before + self._x + in_attention)

    @cached_property
    def backward_recomputed(self) -> float:
        work, heads = self._work, self._grouped
        tiles = work.tiles(work.memory.tile_tokens)
        held = self._x + self.saved_recomputed(with_attention=True)
        (q, kv), (own_q, own_kv) = self._on_tokens(heads.group), self._on_heads(heads.attended)
        # A tile of tensors that are gathered over tp is a copy.
        copied = (tiles > 1 and work.layout.tp > 1) * self._on_tokens(heads.projected)[0] / tiles
        # Groups that are there for speed take no tiles, and hold the normalised stream and its gradient.
        for_speed = heads.groups > 1 and work.memory.overlap_groups and work.memory.head_groups <= work.sp_overlap
        shares_norm, own_tiles = for_speed and bool(self._layer.mixer_norms.before), 1 if for_speed else tiles
        inputs, results = 2 * own_q + 2 * own_kv, own_q + 2 * own_kv
        projecting = (q + 2 * kv) * (own_tiles > 1) + self._before_forward(heads.group) / own_tiles
        gone = q * (heads.groups == 1)  # The output's gradient goes when all of it has been sent.
        if work.layout.sp > 1:
            kernel = inputs + own_q + self._attention_backward(own_q, own_kv)
            moments = [moment - gone for moment in (q + own_q + projecting, 2 * inputs, kernel)]
            travelling = 2 * inputs + 2 * results * (heads.groups > 2)
        else:
            moments, travelling = [projecting, inputs + self._attention_backward(own_q, own_kv)], results
        moments.append(2 * kv - gone + self._before_backward(heads.group, shares_norm) / own_tiles)
        if heads.groups > 1 and work.memory.overlap_groups:
            moments = [moment + travelling for moment in moments]
        if shares_norm:
            in_norm = self._x + self._norm(self._x) + self._norm_backward() - self._on_tokens(heads.projected)[0]
            moments = [2 * self._x + max(moments), in_norm]
        if self._experts:
            moments.append(copied + (self._saved_after() + self._routed(1)) / tiles + self._experts[1].in_backward())
        return held + max(copied + self._after_backward(tiles), *moments)

    def _routed(self, recomputed: int) -> float:
        """Counts what routed experts save, with their input if no shared expert has saved it as it is."""
        if not self._experts:
            return 0
        shared = self._input(self._x, self._block.ffn_in) >= self._x
        return self._experts[recomputed].saved() + self._x * (not shared)

    def _on_tokens(self, heads: HeadCounts) -> tuple[float, float]:
        """Returns the bytes of Q, and of K alone, before the all-to-all."""
        return heads.query * self._head, heads.kv * self._head

    def _on_heads(self, heads: HeadCounts) -> tuple[float, float]:
        q, kv = self._on_tokens(heads)
        return q * self._work.layout.sp, kv * self._work.layout.sp

    def _lse(self, out: float) -> float:
        return out * self._wide / self._layer.mixer.head_dim

    def _norm(self, size: float) -> float:
        """Fused, a norm saves its input. Otherwise it saves that and the scaled input, both in fp32."""
        if self._fused_norm:
            return size * (self._wide if self._layer.norm.unit_offset and not self._work.compiled else 1)
        return (1 if self._work.adapted else 2) * self._wide * size

    def _stream_norms(self, *names: str | None) -> float:
        return self._norm(self._x) * sum(map(bool, names))

    def _kept(self, size: float, gathered: bool) -> float:
        """A linear's input is saved in FP8, unless tp is to gather it."""
        return size * self._fp8 if self._saves_fp8 and not (gathered and self._work.layout.tp > 1) else size

    def _casts(self, grad: float, weights: float) -> float:
        """Counts what a backward pass in FP8 holds, for the input's gradient or else for the weights'."""
        if not self._saves_fp8:
            return self._fp8 * (grad + weights)
        return self._fp8 * grad + max(self._fp8 * (grad + weights), weights)

    def _input(self, size: float, linears: Linears) -> float:
        """Counts what linears save of an input that they share. A frozen one needs it only for an adapter."""
        size = self._kept(size, gathered=linears is self._block.mixer_in or linears is self._block.ffn_in)
        return size * (linears.adapted > 0 or not self._work.adapted) + linears.adapted * self._low_rank

    def _dense(self, weights: float, count: int) -> float:
        """Counts 4-bit weights that are joined and unpacked for a matmul, or else a gradient on its way."""
        if self._work.packs:
            return weights * (1 + NF4_BYTES / self._work.value_bytes * (1 + (count > 1)))
        return weights * self._product / self._work.value_bytes * (not self._work.adapted)

    def _saved_before(self, heads: HeadCounts) -> float:
        q, kv = self._on_tokens(heads)
        of_heads = self._norm(q + kv) + kv * (self._fused_norm or self._wide == 1)  # A view keeps V alive too.
        if self._block.qk_norm_spans_heads and not self._work.compiled:  # No fused kernel has this norm.
            of_heads = (1 + self._wide) * (q + kv) + kv
        normed = self._input(self._x, self._block.mixer_in)
        return self._stream_norms(self._layer.mixer_norms.before) + normed + of_heads * self._block.qk_norm

    def _saved_after(self) -> float:
        block, layer = self._block, self._layer
        inputs = self._input(self._mixed_copy, block.mixer_out) + self._input(self._x, block.ffn_in)
        inputs += self._input(self._ffn_out, block.ffn_out)
        activated = 0 if self._work.compiled else self._ffn_out
        return self._stream_norms(layer.mixer_norms.after, *layer.ffn_norms) + inputs + self._ffn_in + activated

    def _rotating(self, heads: HeadCounts) -> float:
        return 0 if self._work.compiled else 2 * self._wide * self._on_tokens(heads)[0]

    def _before_forward(self, heads: HeadCounts) -> float:
        q, kv = self._on_tokens(heads)
        normed = (q + kv) * self._block.qk_norm
        return self._x + q + 2 * kv + max(self._gathered, normed + max(self._rotating(heads), q + 2 * kv))

    def _norm_backward(self) -> float:
        return 2 * self._x if self._fused_norm else 4 * self._wide * self._x

    def _before_backward(self, heads: HeadCounts, shares_norm: bool) -> float:
        q, kv = self._on_tokens(heads)
        projection = q + 2 * kv + self._gathered + self._scattered + self._x + self._casts(q + 2 * kv, 0)
        saved = self._saved_before(heads) - shares_norm * (self._norm(self._x) + self._x)
        norm = 0 if shares_norm else self._norm_backward()
        return saved + q + 2 * kv + max(projection, norm, q + 2 * kv + self._rotating(heads))

    def _after_backward(self, tiles: int) -> float:
        """Follows the feed-forward part backward: its row-parallel linear, its activation, and its column linears."""
        block, layer = self._block, self._layer
        weights_in, weights_out = (self._weight_bytes * each.features for each in (block.ffn_in, block.ffn_out))
        saved = self._saved_after() + self._x
        gating = self._ffn_in + self._ffn_out - self._input(self._ffn_out, block.ffn_out)  # That input is gone by then.
        in_row = (saved + self._ffn_out + self._gathered) / tiles
        in_row += max(self._dense(weights_out, 1), self._casts(self._x * self._work.layout.tp / tiles, weights_out))
        in_gating = (saved + gating) / tiles + self._dense(weights_out, 1)
        norms = self._stream_norms(layer.mixer_norms.after, layer.ffn_norms.before)
        inputs = self._kept(self._mixed_copy, gathered=False) + self._kept(self._x, gathered=True)
        in_columns = (norms + inputs + 2 * self._x + self._ffn_in + self._gathered + self._scattered) / tiles
        in_columns += max(self._dense(weights_in, block.ffn_in.number), self._casts(self._ffn_in / tiles, weights_in))
        return max(in_row, in_gating, in_columns)

    def _attention_backward(self, q: float, kv: float) -> float:
        """Returns the gradients of Q, K and V, and what the kernel and the ring need to make them."""
        work, wide, ring = self._work, self._wide, self._work.layout.ring
        kernel = q + 2 * kv
        if work.device == "cuda" and wide > 1:  # Flash attention sums dq in fp32, and makes dk and dv by query head.
            # Deterministic, it gives each multiprocessor that works on a head a dq of its own.
            heads = q / self._head / work.layout.sp
            copies = math.ceil(MULTIPROCESSORS / heads) if work.config.train.deterministic else 1
            kernel += wide * q * copies + 2 * q * (kv < q)
        elif work.device == "cuda":
            kernel += 5 * 4 * min(MOST_SCORES, q / 4 / self._layer.mixer.head_dim * work.config.data.seq_len)
        if ring == 1:
            return kernel
        if work.config.parallel.ring_mode == "p2p":
            stacked_and_visiting, in_transit, summed_gradients = 2, 3 * (ring > 2), 2 * wide
            keys = 2 * kv * (stacked_and_visiting + in_transit + summed_gradients)
        else:
            own, received_terms = 1 + wide, wide * (work.device != "cuda")
            keys = 2 * kv * (own + ring * (own + received_terms))
        return wide * q + keys + kernel  # The kernel takes half of the tokens, beside the last call's results.
