"""How ranks run softmax attention: a group of heads at a time, through the all-to-all, the ring and a kernel.

The backward pass of a recomputed layer is written out, because the order in which tensors die is the whole point: one
group of heads and one tile of tokens are live at a time, and gradients overwrite what they replace.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ..attention.function import Attention, InTransit, Outputs, arrived, attend_in_groups, by_group, over_routes
from ..attention.heads import group_count
from ..attention.placement import Route
from ..attention.ulysses import by_token, stacked
from ..execution import Context, Execution
from ..ops.compiling import compiled
from ..parameters import LayerWeights
from ..spec import Layer, Weights
from ..tiles import Tiles
from .mixing import Call, Mixing, TileGradients
from .softmax import SoftmaxAttention
from .softmax_inputs import normalised, qk_mean_squares, queries_keys_values_in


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
        self._tp_size = groups.tp.size
        self._swap = compiled(_swap_for_gradient) if execution.compile else _swap_for_gradient
        # A norm that spans the heads needs them all, so its statistic is found once, before the first group.
        self._statistic = execution.region(qk_mean_squares, layer) if mixer.qk_norm_spans_heads and count > 1 else None
        # Groups that are there for speed share the stream's norm and take no tiles. More groups are there for memory.
        self._for_speed, self._norm = count > 1 and self._overlap and head_groups <= execution.sp_overlap, None
        if self._for_speed and layer.mixer_norms.before:
            self._norm = execution.region(normalised, layer)
            layer = replace(layer, mixer_norms=layer.mixer_norms._replace(before=None))
        skipped = "column" if mixer.ends_in_matmul else None
        self._projections = {
            group: execution.region(queries_keys_values_in(group.parts), layer, skipped) for group in self._groups
        }

    def __call__(self, x: Tensor, weights: Weights, context: Context) -> list[Tensor]:
        tokens = self._tokens(Call(x, weights, context, Tiles(len(x), 0, self._tp_size)))

        def project(group: Attention) -> list[Tensor]:
            qkv = self._projections[group](tokens, self._for_heads(weights, group.heads))
            return list(map(by_token, qkv, group.parts))

        return [attend_in_groups(self._groups, project, context.batch.routes[self._window])]

    def forward(self, call: Call) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the output for this rank's tokens, and each group's log-sum-exp.

        With one route that stays with the heads. With several it goes to the tokens, where its size is always the same.
        """
        call = self._with_own_tiles(call)
        tokens, routes = self._tokens(call), call.context.batch.routes[self._window]
        outputs, lses = Outputs(self._groups, routes), []

        def attend(group: Attention, route: Route, qkv: list[Tensor]) -> tuple[list[Tensor], int]:
            out, lse = group.on(route).forward(qkv[0], qkv[1], qkv[2], route.plan)
            qkv.clear()
            if len(routes) > 1:
                return [out, lse.T[..., None]], 0
            lses.append(lse)
            return [out], 0

        for group, (out, *lse) in self._by_group(routes, lambda group: [self._send(call, group, tokens)], attend):
            outputs.add(group, out)
            lses += [over_routes(pieces, routes) for pieces in lse]
        return [outputs.whole], lses

    def take_gradients(self, mixed: list[Tensor], kept: list[Tensor], grads: TileGradients, tiles: Tiles) -> None:
        """The backward pass sees a head's output only through its dot product with the output's gradient.

        So a multiple of the gradient with the same product serves as well, and one ratio a head is kept and exchanged
        instead of the output.
        """
        ratios, is_tiled = mixed[0].new_empty(*mixed[0].shape[:2], 1, dtype=torch.float32), len(tiles.spans) > 1
        for span, parts in grads:
            out = mixed[0].unflatten(0, (self._tp_size, -1))[:, span]
            tiles.write(ratios, span, self._swap(out, parts[0].view(out.shape), is_tiled).flatten(0, 1))
            mixed[0] = mixed[0] if is_tiled else parts[0]
            del out, parts[0]
        kept.append(ratios)

    def backward(self, call: Call, grads: list[Tensor], kept: list[Tensor], grad_x: Tensor, totals: Weights) -> None:
        call = self._with_own_tiles(call)
        (x, weights, context, tiles), tokens = call, self._tokens(call)
        routes = context.batch.routes[self._window]
        grads[:], ratios, lses = by_group(grads.pop(), self._groups), by_group(kept.pop(), self._groups), kept
        # The groups' gradients meet in these regions' results, or else in the stream itself.
        shared = [region for region in (self._norm, self._statistic) if region]
        onto, sums = None if self._norm else grad_x, [None] * len(shared)

        def send(group: Attention) -> list[InTransit]:
            """The gradient goes first, and travels while Q, K and V are projected again."""
            ahead = [grads.pop(0), ratios.pop(0), *([lses.pop(0)] if len(routes) > 1 else [])]
            return [group.to_heads(routes, ahead), self._send(call, group, tokens)]

        def differentiate(group: Attention, route: Route, tensors: list[Tensor]) -> tuple[list[Tensor], int]:
            grad, ratio, *arrived_lse, q, k, v = tensors
            tensors.clear()
            lse = arrived_lse.pop()[..., 0].T if arrived_lse else lses.pop(0)
            out = torch.mul(grad, ratio, out=grad.new_empty(grad.shape))
            return list(group.on(route).backward(grad, q, k, v, out, lse, route.plan)), 2

        for group, pieces in self._by_group(routes, send, differentiate):
            grad_qkv = [
                stacked(over_routes(each, routes, parts)) for each, parts in zip(pieces, group.parts, strict=True)
            ]
            own, own_totals = self._for_heads(weights, group.heads), self._for_heads(totals, group.heads)
            project = self._projections[group]
            leading = 1 + bool(self._statistic)
            for span, parts in tiles.backward(project, tokens, leading, own, grad_qkv, own_totals, onto):
                sums = [tiles.add(total, span, parts.pop(0)) for total in sums]
            grad_qkv.clear()
        tokens.clear()
        for region in shared:
            tiles.add_backward(region, x, weights, [cast(Tensor, sums.pop(0))], totals, grad_x)

    def _with_own_tiles(self, call: Call) -> Call:
        return call._replace(tiles=Tiles(len(call.x), 0, self._tp_size)) if self._for_speed else call

    def _tokens(self, call: Call) -> list[Tensor]:
        """Returns what every group's projection reads."""
        x, weights, context, tiles = call
        stream = tiles.forward(self._norm, [x], weights) if self._norm else [x]
        statistic = tiles.forward(self._statistic, [x], weights) if self._statistic else []
        return [*stream, *statistic, *(context.rotary[self._rope] if self._rope else ())]

    def _send(self, call: Call, group: Attention, tokens: list[Tensor]) -> InTransit:
        """Projects a group's Q, K and V, and starts them on their way."""
        qkv = call.tiles.forward(self._projections[group], tokens, self._for_heads(call.weights, group.heads))
        qkv = list(map(by_token, qkv, group.parts))
        return group.to_heads(call.context.batch.routes[self._window], qkv, kv_like=2)

    def _by_group(
        self,
        routes: list[Route],
        send: Callable[[Attention], list[InTransit]],
        work: Callable[[Attention, Route, list[Tensor]], tuple[list[Tensor], int]],
    ) -> Iterator[tuple[Attention, list[list[Tensor]]]]:
        """Yields each group's results, in pieces by route. `work` gives some tensors, and how many have KV heads.

        With `overlap`, a group's inputs travel while the next is projected, and its results while that is attended.
        """

        def run(group: Attention, arriving: list[InTransit]) -> InTransit:
            return [
                group.to_tokens(route, *work(group, route, [x for each in arriving for x in each[i].wait()]))
                for i, route in enumerate(routes)
            ]

        if not self._overlap:
            yield from ((group, arrived(run(group, send(group)))) for group in self._groups)
            return
        arriving, leaving = [send(self._groups[0])], []
        for i, group in enumerate(self._groups):
            if i + 1 < len(self._groups):
                arriving.append(send(self._groups[i + 1]))
            leaving.append(run(group, arriving.pop(0)))
            if i:
                yield self._groups[i - 1], arrived(leaving.pop(0))
        yield self._groups[-1], arrived(leaving.pop())


def _swap_for_gradient(out: Tensor, grad: Tensor, in_place: bool) -> Tensor:
    """Returns r such that (r × grad) · grad = out · grad, along the last axis, in fp32. It may overwrite `out`."""
    wide = grad.float()
    ratio = (out * wide).sum(-1, keepdim=True) / wide.square().sum(-1, keepdim=True).clamp(min=1e-37)
    if in_place:
        out.copy_(grad)
    return ratio
