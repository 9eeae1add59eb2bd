"""What the planner asks about a mixer, beyond what its `Param`s and its widths say."""

from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

from ..block import BlockWork, HeadCounts
from ..hardware import Hardware
from ..kernels import Kernels
from ..model import LayerCounts
from ..work import Work


class Sizes(NamedTuple):
    """The bytes of some heads' tensors in a micro-batch."""

    query: float  # These inputs have a head for each of the mixer's.
    kv: float  # These have KV heads.
    out: float

    @property
    def inputs(self) -> float:
        return self.query + self.kv


class MixerCost(ABC):
    """Memory is in bytes, for one layer and micro-batch. Traffic and time are for all the layers in `count`."""

    part = "attention"  # A step's time has a part of this name.
    keeps_output = True  # Its backward pass reads its output, with a log-sum-exp.

    def __init__(self, work: Work, block: BlockWork) -> None:
        self._work, self._block, self._wide = work, block, work.widening
        self._feature = work.tokens * work.value_bytes  # One channel of a tp group's tokens takes this much.

    def on_tokens(self, heads: HeadCounts) -> Sizes:
        """Returns the sizes before the all-to-all."""
        (query, kv), feature = self._block.input_widths, self._feature
        out = self._block.layer.mixer.head_dim
        return Sizes(heads.query * query * feature, heads.kv * kv * feature, heads.query * out * feature)

    def on_heads(self, heads: HeadCounts) -> Sizes:
        return self.on_tokens(HeadCounts(*(count * self._work.layout.sp for count in heads)))

    def lse(self, sizes: Sizes) -> float:
        return sizes.out * self._wide / self._block.layer.mixer.head_dim * self.keeps_output

    @property
    def compressed(self) -> float:
        """Returns the result of `compress_input`, which is the input of the projections."""
        return self._work.stream_bytes

    def saved_compressing(self) -> float:
        """Counts what `compress_input` and the projections save of that."""
        return 0

    def saved_projecting(self, heads: HeadCounts) -> float:
        """Counts what is saved between the projections and the all-to-all."""
        return 0

    def projecting(self, heads: HeadCounts, backward: bool) -> float:
        """Returns the most that the work there needs beside the projections, or beside their gradients."""
        return self.on_tokens(heads).inputs

    @abstractmethod
    def kept(self, heads: HeadCounts) -> float:
        """Counts what a rank keeps for the backward pass of its heads, besides their inputs and the `lse`."""

    @abstractmethod
    def backward(self, heads: HeadCounts) -> float:
        """Returns the inputs' gradients, and what the kernel and the ring need to make them."""

    def saved_gating(self, out: float) -> float:
        """Counts what a gate saves besides the mixed heads: its projection, or the sigmoid of that."""
        return out

    def gating_backward(self, out: float) -> float:
        """Returns the gradients that are live in a gate at once: its result's, and those of its two factors."""
        return 3 * out

    def projection_calls(self) -> int:
        """Counts the column-parallel matmuls of a group of heads, each of which gathers its input over tp."""
        return 1

    @property
    def gathered(self) -> float:
        """Returns a tp rank's part of what a group of heads gathers with no matmul."""
        return 0

    def exchanged(self, count: LayerCounts) -> float:
        """Returns what a rank sends over sp for a micro-batch."""
        work, heads, layout = self._work, self._block.layer.mixer.heads, self._work.layout
        heads_sent = partial(work.spreading.heads_sent, heads, layout.tp, layout.sp)
        overlapped, grouped = work.overlapped(self._block).groups, work.grouped(self._block).groups
        sent = self._all_to_all(count, heads_sent(overlapped), heads_sent(grouped))
        # With several routes, a recomputed layer's log-sum-exp goes to the tokens in each forward pass, and comes back.
        trips = 2 * count.recomputed + count.bare + work.replays(self._block)
        several = heads_sent(grouped, on_several_routes=True)
        return sent + trips * self.lse(self.on_tokens(several))

    def _all_to_all(self, count: LayerCounts, whole: HeadCounts, grouped: HeadCounts) -> float:
        """A token sends the heads `whole` in layers that keep their activations, and `grouped` in recomputed ones."""
        kept, again = self.on_tokens(whole), self.on_tokens(grouped)
        passes = 2 * count.recomputed + count.bare + self._work.replays(self._block)
        # A recomputed layer sends its inputs once more, and one fp32 number for each token and head for the output.
        recomputing = count.recomputed * (again.inputs + self.lse(again))
        return 2 * count.whole * (kept.inputs + kept.out) + passes * (again.inputs + again.out) + recomputing

    @abstractmethod
    def on_the_ring(self, count: LayerCounts) -> float:
        """Returns what a rank sends around the ring for a micro-batch."""

    @abstractmethod
    def seconds(self, count: LayerCounts, hardware: Hardware, kernels: Kernels) -> float:
        """Times the mixing of a micro-batch on the rank with the most heads."""
