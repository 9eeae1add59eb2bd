"""The bytes of activations in one block and in the loss, following the order in which the model's tensors die."""

import math
from functools import cached_property

from ...models.memory import LOSS_BANDS, MOST_LOGITS
from .block import BlockWork, HeadCounts, Linears
from .experts import ExpertWork
from .mixers import mixer_cost
from .work import NF4_BYTES, Work


class _Stream:
    """The sizes that follow from the residual stream alone. `_x` is the bytes of a rank's share of it."""

    def __init__(self, work: Work) -> None:
        self._work, self._x, tp = work, work.stream_bytes, work.layout.tp
        self._wide = work.widening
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
    """The activations of one kind of block. `before` and `after` are its parts on either side of the mixing."""

    def __init__(self, work: Work, block: BlockWork) -> None:
        super().__init__(work)
        self._block, self._layer, hidden = block, block.layer, work.spec.hidden_size
        self._ungrouped, self._grouped = block.heads(1), work.grouped(block)
        feature = work.tokens * work.value_bytes
        self._mixer = mixer_cost(work, block)
        self._out = self._mixer.on_tokens(self._ungrouped.projected).out
        self._ffn_in, self._ffn_out = feature * block.ffn_in.features, feature * block.ffn_out.features
        self._weight_bytes = hidden * work.value_bytes  # Each feature of a linear takes this much.
        self._low_rank = self._x * work.config.lora.rank / hidden  # It lies between an adapter's matrices.
        self._fp8 = work.casts_to_fp8 / work.value_bytes  # An FP8 copy takes this share of its original.
        self._saves_fp8 = work.casts_to_fp8 and not work.adapted
        self._whole_experts = block.experts and ExpertWork(work, block, block.experts, recomputed=False)
        self._recomputed_experts = block.experts and ExpertWork(work, block, block.experts, recomputed=True)
        # The output linear saves a tensor of its own if that is cast or gated. The mixer keeps the original.
        self._mixed_copy = feature * block.mixer_out.features * (self._saves_fp8 or bool(block.gate.number))

    @cached_property
    def saved_whole(self) -> float:
        """Counts what a block saves if it is not recomputed."""
        heads, overlapped, mixer = self._ungrouped, self._work.overlapped(self._block), self._mixer
        own = mixer.on_heads(heads.attended)
        kv = own.kv * overlapped.exchanged.kv / heads.exchanged.kv  # Groups that split a KV head each keep it.
        # The output is saved on the tokens' side too, unless that is the tensor which the mixer keeps.
        is_saved, is_kept = self._block.gate.number or not self._saves_fp8, mixer.keeps_output
        exchanged = self._out if is_saved and (self._work.layout.sp > 1 or not is_kept) else 0
        # Each further group casts the normalised stream anew.
        casts = (overlapped.groups - 1) * self._x * self._fp8 * (self._saves_fp8 and self._work.layout.tp == 1)
        mixing = own.query + kv + mixer.kept(heads.attended) + mixer.lse(own) + exchanged + casts
        saved = self._saved_before(heads.projected) + mixing + self._saved_after() + self._routed(self._whole_experts)
        return saved + self._work.value_bytes * (self._block.mixer_in.copied + self._block.gate.copied)

    def saved_recomputed(self, with_attention: bool) -> float:
        sizes = self._mixer.on_tokens(self._grouped.projected)
        return self._x + (sizes.out + self._mixer.lse(sizes)) * with_attention

    @cached_property
    def backward_whole(self) -> float:
        """Returns the most that a block needs, beyond its weights, their gradients and what others have saved."""
        heads, mixer = self._ungrouped.attended, self._mixer
        own, before = mixer.on_heads(heads), self._saved_before(self._ungrouped.projected) + self._x
        below_mlp = self.saved_whole - self._saved_after() - self._routed(self._whole_experts)
        gradient = own.out * (2 if self._work.layout.sp > 1 else 1)
        in_mixer = own.inputs + mixer.kept(heads) + mixer.lse(own) + gradient + mixer.backward(heads)
        in_experts = self.saved_whole + self._x + self._whole_experts.in_backward() if self._whole_experts else 0
        return max(in_experts, below_mlp + self._after_backward(1), before + self._x + in_mixer)

    @cached_property
    def backward_recomputed(self) -> float:
        """Returns the same for a recomputed block, which works in tiles of tokens and in groups of heads."""
        tiles = self._work.tiles(self._work.memory.tile_tokens)
        held = self._x + self.saved_recomputed(with_attention=True)
        # A tile of tensors that are gathered over tp is a copy.
        copied = (tiles > 1 and self._work.layout.tp > 1) * self._out / tiles
        moments = [copied + self._after_backward(tiles), self._groups_backward(tiles)]
        if experts := self._recomputed_experts:
            moments.append(copied + (self._saved_after() + self._routed(experts)) / tiles + experts.in_backward())
        return held + max(moments)

    def _groups_backward(self, tiles: int) -> float:
        """Returns the most that a recomputed block needs while its groups of heads go backward."""
        work, heads, mixer = self._work, self._grouped, self._mixer
        group, own = mixer.on_tokens(heads.group), mixer.on_heads(heads.attended)
        overlaps = heads.groups > 1 and work.memory.overlap_groups
        # Groups that are there for speed take no tiles, and hold the normalised stream and its gradient.
        for_speed = overlaps and work.memory.head_groups <= work.sp_overlap
        compresses = heads.groups > 1 and self._layer.mixer.compresses  # Any groups share what that gives.
        shares_norm = compresses or (for_speed and bool(self._layer.mixer_norms.before))
        tiles = 1 if for_speed else tiles
        inputs, results = own.inputs + own.out, own.inputs
        projecting = group.inputs * (tiles > 1) + self._before_forward(heads.group) / tiles
        gone = group.out * (heads.groups == 1)  # The output's gradient goes when all of it has been sent.
        kernel = inputs + mixer.kept(heads.attended) + mixer.backward(heads.attended)
        if work.layout.sp > 1:
            mixing = max(group.out + own.out + projecting, 2 * inputs, kernel) - gone
            travelling = (1 + work.holds_sent) * (inputs + results * (heads.groups > 2))
        else:  # The gradient that the kernel reads is among what is held.
            mixing, travelling = max(projecting, kernel - own.out), results
        in_projections = group.inputs - group.out - gone + self._before_backward(heads.group, shares_norm) / tiles
        in_a_group = max(mixing, in_projections) + travelling * overlaps
        if not shares_norm:
            return in_a_group
        in_norm = mixer.compressed + (self._norm(self._x) + self._norm_backward()) / tiles - self._out
        return max(2 * mixer.compressed + in_a_group, in_norm)

    def _routed(self, experts: ExpertWork | None) -> float:
        """Counts what routed experts save, with their input if no shared expert has saved it as it is."""
        if not experts:
            return 0
        shared = self._input(self._x, self._block.ffn_in) >= self._x
        return experts.saved() + self._x * (not shared)

    def _norm(self, size: float) -> float:
        return self._work.saved_by_norm(size, self._layer.norm)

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
        columns = self._block.mixer_in, self._block.gate, self._block.ffn_in
        size = self._kept(size, gathered=any(linears is each for each in columns))
        return size * (linears.adapted > 0 or not self._work.adapted) + linears.adapted * self._low_rank

    def _dense(self, weights: float, count: int) -> float:
        """Counts 4-bit weights that are joined and unpacked for a matmul, or else a gradient on its way."""
        if self._work.packs:
            return weights * (1 + NF4_BYTES / self._work.value_bytes * (1 + (count > 1)))
        return weights * self._product / self._work.value_bytes * (not self._work.adapted)

    def _saved_before(self, heads: HeadCounts) -> float:
        block, mixer = self._block, self._mixer
        normed = self._input(self._x, block.unsplit if block.unsplit.number else block.mixer_in)
        own = mixer.saved_compressing() + mixer.saved_projecting(heads)
        return self._stream_norms(self._layer.mixer_norms.before) + normed + own

    def _saved_gating(self) -> float:
        """A gate normalises the stream anew. A norm that saves its input as it is adds nothing by that."""
        if not self._block.gate.number:
            return 0
        normed = self._stream_norms(self._layer.mixer_norms.before)
        is_shared = self._wide == 1 or normed == self._x
        normed += self._input(self._x, self._block.gate) - min(normed, self._x) * is_shared
        return normed + self._mixer.saved_gating(self._out)

    def _saved_after(self) -> float:
        block, layer = self._block, self._layer
        inputs = self._input(self._mixed_copy, block.mixer_out) + self._input(self._x, block.ffn_in)
        inputs += self._input(self._ffn_out, block.ffn_out)
        inputs += self._saved_gating()
        activated = 0 if self._work.compiled else self._ffn_out
        return self._stream_norms(layer.mixer_norms.after, *layer.ffn_norms) + inputs + self._ffn_in + activated

    def _before_forward(self, heads: HeadCounts) -> float:
        projected = self._mixer.on_tokens(heads).inputs
        return self._x + projected + max(self._gathered, self._mixer.projecting(heads, backward=False))

    def _norm_backward(self) -> float:
        return 2 * self._x if self._work.fuses_norms else 4 * self._wide * self._x

    def _before_backward(self, heads: HeadCounts, shares_norm: bool) -> float:
        projected = self._mixer.on_tokens(heads).inputs
        projection = projected + self._gathered + self._scattered + self._x + self._casts(projected, 0)
        saved = self._saved_before(heads) - shares_norm * (self._norm(self._x) + self._x)
        norm = 0 if shares_norm else self._norm_backward()
        return saved + projected + max(projection, norm, self._mixer.projecting(heads, backward=True))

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
        inputs += self._saved_gating()
        in_columns = (norms + inputs + 2 * self._x + self._ffn_in + self._gathered + self._scattered) / tiles
        in_columns += max(self._dense(weights_in, block.ffn_in.number), self._casts(self._ffn_in / tiles, weights_in))
        return max(in_row, in_gating, in_columns, self._gate_backward() / tiles)

    def _gate_backward(self) -> float:
        """What a gate saves outlives the feed-forward part, and may weigh more than that does."""
        if not self._block.gate.number:
            return 0
        in_norm = self._mixed_copy + self._stream_norms(self._layer.ffn_norms.before) + self._norm_backward()
        return self._saved_gating() + 2 * self._x + max(in_norm, self._mixer.gating_backward(self._out))
