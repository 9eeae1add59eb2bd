"""How ranks run softmax attention: a group of heads at a time, through the all-to-all, the ring and a kernel.

The backward pass of a recomputed layer is written out, because the order in which tensors die is the whole point: one
group of heads and one tile of tokens are live at a time, and gradients overwrite what they replace.
"""

from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch import Tensor

from ...parallel_state.collectives import Pending
from ..attention.function import Attention, attend_in_groups
from ..attention.heads import group_count
from ..execution import Context, Execution
from ..parameters import LayerWeights
from ..spec import Layer, Weights
from ..tiles import Tiles
from .mixing import Call, Mixing, TileGradients
from .softmax import SoftmaxAttention
from .softmax_inputs import qk_mean_squares, queries_keys_values


class SoftmaxMixing(Mixing):
    def __init__(self, layer: Layer, weights: LayerWeights, execution: Execution, head_groups: int) -> None:
        groups, mixer = execution.groups, cast(SoftmaxAttention, layer.mixer)
        heads = mixer.heads.over_ranks(groups.tp.size)[groups.tp.rank]
        count = group_count(head_groups, mixer.num_heads, groups.tp.size, groups.sp.size)
        self._groups = [
            Attention(part, execution.kernel, groups.sp, groups.ring, execution.ring_mode)
            for part in heads.in_groups(count, groups.sp.size)
        ]
        self._rope, self._window, self._overlap = mixer.rope, mixer.window, execution.memory.overlap_groups
        self._for_heads = weights.for_heads if count > 1 else lambda weights, part: weights
        self._project = execution.region(queries_keys_values, layer, "column" if mixer.ends_in_matmul else None)
        # A norm that spans the heads needs them all, so its statistic is found once, before the first group.
        self._statistic = execution.region(qk_mean_squares, layer) if mixer.qk_norm_spans_heads and count > 1 else None

    def __call__(self, x: Tensor, weights: Weights, context: Context) -> list[Tensor]:
        tokens = [x, *(self._statistic([x], weights) if self._statistic else ()), *self._rotary(context)]
        return attend_in_groups(
            self._groups,
            lambda group: self._project(tokens, self._for_heads(weights, group.heads)),
            context.batch.plans[self._window],
        )

    def forward(self, call: Call) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each group's output for this rank's tokens, and its log-sum-exp for this rank's heads."""
        tokens, plan, lses = self._tokens(call), call.context.batch.plans[self._window], []

        def attend(group: Attention, qkv: list[Tensor]) -> Pending[list[Tensor]]:
            out, lse = group.ring.forward(qkv[0], qkv[1], qkv[2], plan)
            qkv.clear()
            lses.append(lse)
            return group.all_to_all.to_tokens([out], [])

        results = self._by_group(lambda group: self._send(call, group, tokens, []), attend)
        return [heads[0] for _, heads in results], lses

    def take_gradients(self, mixed: list[Tensor], kept: list[Tensor], grads: TileGradients, tiles: Tiles) -> None:
        """The backward pass sees a head's output only through its dot product with the output's gradient.

        So a multiple of the gradient with the same product serves as well, and one ratio a head is kept and exchanged
        instead of the output.
        """
        ratios = [heads.new_empty(*heads.shape[:2], 1, dtype=torch.float32) for heads in mixed]
        for span, parts in grads:
            for heads, ratio in zip(mixed, ratios, strict=True):
                tiles.write(ratio, span, _projection_ratio(tiles.read(heads, span), parts[0]))
                tiles.write(heads, span, parts.pop(0))
        kept += ratios

    def backward(self, call: Call, grads: list[Tensor], kept: list[Tensor], grad_x: Tensor, totals: Weights) -> None:
        (x, weights, context, tiles), tokens = call, self._tokens(call)
        lses, ratios = kept[: len(grads)], kept[len(grads) :]
        kept.clear()
        grad_tokens = [grad_x, torch.zeros_like(tokens[1])] if self._statistic else [grad_x]

        def send(group: Attention) -> Pending[list[Tensor]]:
            ratio = group.all_to_all.to_heads([ratios.pop(0)], [])
            return self._send(call, group, tokens, grads).then(lambda tensors: tensors + ratio.wait())

        def differentiate(group: Attention, tensors: list[Tensor]) -> Pending[list[Tensor]]:
            grad, q, k, v, ratio = tensors
            tensors.clear()
            out = torch.mul(grad, ratio, out=grad.new_empty(grad.shape))
            dq, dk, dv = group.ring.backward(grad, q, k, v, out, lses.pop(0), context.batch.plans[self._window])
            del grad, q, k, v, out
            return group.all_to_all.to_tokens([dq], [dk, dv])

        for group, grad_qkv in self._by_group(send, differentiate):
            own, own_totals = self._for_heads(weights, group.heads), self._for_heads(totals, group.heads)
            for span, parts in tiles.backward(self._project, tokens, len(grad_tokens), own, grad_qkv, own_totals):
                for total in grad_tokens:
                    tiles.add(total, span, parts.pop(0))
            grad_qkv.clear()
        if self._statistic:
            for span, parts in tiles.backward(self._statistic, [x], 1, weights, grad_tokens[1:], totals):
                tiles.add(grad_x, span, parts.pop())

    def _rotary(self, context: Context) -> tuple[Tensor, ...]:
        return context.rotary[self._rope] if self._rope else ()

    def _tokens(self, call: Call) -> list[Tensor]:
        statistic = call.tiles.forward(self._statistic, [call.x], call.weights) if self._statistic else []
        return [call.x, *statistic, *self._rotary(call.context)]

    def _send(self, call: Call, group: Attention, tokens: list[Tensor], grads: list[Tensor]) -> Pending[list[Tensor]]:
        """Starts a group's Q, K and V on their way, behind the next of `grads` if there is one."""
        q, k, v = call.tiles.forward(self._project, tokens, self._for_heads(call.weights, group.heads))
        return group.all_to_all.to_heads([grads.pop(0), q] if grads else [q], [k, v])

    def _by_group(
        self,
        send: Callable[[Attention], Pending[list[Tensor]]],
        work: Callable[[Attention, list[Tensor]], Pending[list[Tensor]]],
    ) -> Iterator[tuple[Attention, list[Tensor]]]:
        """Yields each group's result. With `overlap`, the next inputs and the last result travel meanwhile."""
        if not self._overlap:
            yield from ((group, work(group, send(group).wait()).wait()) for group in self._groups)
            return
        arriving, leaving = send(self._groups[0]), []
        for i, group in enumerate(self._groups):
            inputs = arriving.wait()
            if i + 1 < len(self._groups):
                arriving = send(self._groups[i + 1])
            leaving.append(work(group, inputs))
            if i:
                yield self._groups[i - 1], leaving.pop(0).wait()
        yield self._groups[-1], leaving.pop().wait()


def _projection_ratio(x: Tensor, onto: Tensor) -> Tensor:
    """Returns r such that (r × onto) · onto = x · onto, along the last axis, in fp32."""
    onto = onto.float()
    return (x * onto).sum(-1, keepdim=True) / onto.square().sum(-1, keepdim=True).clamp(min=1e-37)
