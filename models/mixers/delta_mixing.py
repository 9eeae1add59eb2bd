"""What gated delta attention adds to `GroupedMixing`."""

from typing import cast

from torch import Tensor

from ..attention.head_group import HeadGroup
from ..attention.heads import Heads
from ..delta.convolution import Convolving
from ..delta.group import DeltaGroup
from ..execution import Execution
from ..memory import CONVOLVED_VALUES
from ..ops.linears import Ops
from ..spec import Layer, Weights
from .gated_delta import GatedDelta
from .grouped_mixing import GroupedMixing
from .mixing import project


class DeltaMixing(GroupedMixing):
    def _group(self, heads: Heads, execution: Execution) -> HeadGroup:
        mixer, groups = cast(GatedDelta, self._mixer), execution.groups
        convolving = Convolving(execution.compile, CONVOLVED_VALUES["cuda" if execution.plays_gpu else "cpu"])
        return DeltaGroup(heads, mixer, execution.delta_kernel, groups.sp, groups.ring, convolving)

    @staticmethod
    def _inputs(
        tokens: list[Tensor],
        weights: Weights,
        layer: Layer,
        ops: Ops,
        last_ops: Ops,
        parts: tuple[int, ...],
        is_compressed: bool,
    ) -> list[Tensor]:
        inputs = zip(project(tokens, weights, layer, ops, last_ops, is_compressed), parts, strict=True)
        return [x.unflatten(1, (count, -1)).transpose(0, 1).flatten(0, 1) for x, count in inputs]
