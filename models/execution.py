"""How a model is run, as opposed to what it computes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..parallel_state.manager import Group, ProcessGroupManager
from .attention.kernels import Kernel
from .attention.placement import Route
from .batch import MicroBatch
from .delta.kernels import Chunked, DeltaKernel
from .experts.rounds import Counts, Rounds
from .memory import MemoryOptions
from .ops.compiling import compiled
from .ops.linears import Ops
from .rope import Rope
from .spec import Layer, Weights
from .tiles import Backward, Region


@dataclass(frozen=True, kw_only=True)
class Execution:
    groups: ProcessGroupManager
    kernel: Kernel
    delta_kernel: DeltaKernel = Chunked()
    dtype: torch.dtype = torch.float32
    memory: MemoryOptions = MemoryOptions()
    ring_mode: str = "p2p"
    sp_overlap: int = 1
    compile: bool = False
    fp8: str = "off"
    norm: str = "torch"
    plays_gpu: bool = False  # Work is cut as suits a GPU, which a CPU that rehearses one does too.
    # In a rehearsal the other ranks send nothing, so this gives the counts of a routing in place of theirs.
    assumed_counts: Callable[[Rounds, int], Counts] | None = None

    @cached_property
    def ops(self) -> Ops:
        tp = self.groups.tp if self.groups.tp.size > 1 else Group()  # With no name, all ranks compile the same code.
        return Ops(tp, self.fp8, self.norm)

    def region(self, function: Callable[..., list[Tensor]], layer: Layer, skipped: Any = None) -> Region:
        """Returns a token-wise part of a layer, compiled if the run is.

        `function` gets a second `Ops` for its last sublayer. If only gradients are wanted, it leaves out `skipped`.
        """
        forward, both_ways = function, _both_ways
        if self.compile:
            forward, both_ways = (compiled(each, collectives=self.groups.tp.size > 1) for each in (forward, both_ways))
        ops, skipping = self.ops, replace(self.ops, skipped=skipped)

        def run(
            tokens: list[Tensor], weights: Weights, backward: Backward | None = None, skips: bool = False
        ) -> list[Tensor]:
            if backward:
                return both_ways(function, backward, tokens, weights, layer, ops, skipping)
            return forward(tokens, weights, layer, ops, skipping if skips else ops)

        return run


def _both_ways(function: Callable[..., list[Tensor]], backward: Backward, *arguments: Any) -> list[Tensor]:
    return backward.of(function(*arguments))


class Context(NamedTuple):
    """What the blocks of one forward pass share."""

    batch: MicroBatch
    rotary: dict[Rope, tuple[Tensor, Tensor]]
    routings: dict[int, Any]  # A layer with experts leaves its routing here, for when it is recomputed.
    layer: int = 0  # Each block puts its own number here.

    def routes(self, window: int | None) -> list[Route]:
        batch, routes = self.batch, self.batch.routes[window]
        if batch.prompt_cache:
            return [route._replace(keep_state=batch.prompt_cache.states[self.layer].__setitem__) for route in routes]
        return batch.probe.watching(self.layer, routes, batch.padding_by_route) if batch.probe else routes
