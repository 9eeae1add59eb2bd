"""What softmax attention adds to `GroupedMixing`. With the log-sum-exp kept, its backward pass attends only once."""

from typing import cast

import torch
from torch import Tensor

from ..attention.head_group import HeadGroup, by_group
from ..attention.heads import Heads
from ..attention.latent import ExpandingAttention
from ..attention.placement import Route
from ..attention.softmax import Attention, SinkAttention
from ..execution import Execution
from ..ops.compiling import compiled_if
from ..parameters import LayerWeights
from ..spec import Layer
from ..tiles import Tiles
from .grouped_mixing import GroupedMixing
from .latent import LatentAttention
from .mixing import Call, TileGradients
from .softmax import SoftmaxAttention
from .softmax_inputs import qk_mean_squares, queries_keys_values


class SoftmaxMixing(GroupedMixing):
    _inputs = staticmethod(queries_keys_values)

    def __init__(self, layer: Layer, weights: LayerWeights, execution: Execution, head_groups: int) -> None:
        super().__init__(layer, weights, execution, head_groups)
        mixer = cast(SoftmaxAttention, layer.mixer)
        self._rope = mixer.rope
        self._swap = compiled_if(execution.compile, _swap_for_gradient)
        if mixer.qk_norm_spans_heads and self.group_count > 1:  # Its statistic needs all the heads.
            self._shared.append(execution.region(qk_mean_squares, layer))

    def take_gradients(self, mixed: list[Tensor], kept: list[Tensor], grads: TileGradients, tiles: Tiles) -> None:
        """The backward pass sees a head's output only through its dot product with the output's gradient.

        So a multiple of the gradient with the same product serves as well, and one ratio a head is kept and exchanged
        instead of the output.
        """
        ratios, is_tiled = mixed[0].new_empty(*mixed[0].shape[:2], 1, dtype=torch.float32), len(tiles.spans) > 1
        for span, parts in grads:
            out = mixed[0].unflatten(0, (self._tp.size, -1))[:, span]
            tiles.write(ratios, span, self._swap(out, parts[0].view(out.shape), is_tiled).flatten(0, 1))
            mixed[0] = mixed[0] if is_tiled else parts[0]
            del out, parts[0]
        kept.append(ratios)

    def _group(self, heads: Heads, execution: Execution) -> HeadGroup:
        mixer, groups = cast(SoftmaxAttention, self._mixer), execution.groups
        arguments = heads, execution.kernel, groups.sp, groups.ring, execution.ring_mode
        if isinstance(mixer, LatentAttention):
            return ExpandingAttention(*arguments, mixer.head_dim)
        return (SinkAttention if mixer.sinks else Attention)(*arguments)

    def _tokens(self, call: Call) -> list[Tensor]:
        return [*super()._tokens(call), *(call.context.rotary[self._rope] if self._rope else ())]

    def _keep(self, results: list[Tensor], kept: list[Tensor], routes: list[Route]) -> list[Tensor]:
        """With one route the log-sum-exp stays with the heads. With several it goes to the tokens.

        There its size is always the same.
        """
        lse = results[0]
        results.clear()
        if len(routes) > 1:
            return [lse.T[..., None]]
        kept.append(lse)
        return []

    def _ahead(self, kept: list[Tensor], routes: list[Route]) -> list[list[Tensor]]:
        return [[ratio, kept.pop(0)] if len(routes) > 1 else [ratio] for ratio in by_group(kept.pop(), self._groups)]

    def _restore(
        self,
        group: HeadGroup,
        route: Route,
        grad: Tensor,
        tensors: list[Tensor],
        weights: list[Tensor],
        kept: list[Tensor],
    ) -> tuple[Tensor | None, list[Tensor]]:
        ratio, *arrived_lse, q, k, v = tensors
        lse = arrived_lse[0][..., 0].T if arrived_lse else kept.pop(0)
        return torch.mul(grad, ratio, out=grad.new_empty(grad.shape)), [lse, q, k, v, *weights]


def _swap_for_gradient(out: Tensor, grad: Tensor, in_place: bool) -> Tensor:
    """Returns r such that (r × grad) · grad = out · grad, along the last axis, in fp32. It may overwrite `out`."""
    wide = grad.float()
    ratio = (out * wide).sum(-1, keepdim=True) / wide.square().sum(-1, keepdim=True).clamp(min=1e-37)
    if in_place:
        out.copy_(grad)
    return ratio
