"""How ranks run Ithaca's own mixers: a group of heads at a time, through the all-to-all, the ring and a kernel.

The backward pass of a recomputed layer is written out, because the order in which tensors die is the whole point: one
group of heads and one tile of tokens are live at a time, and gradients overwrite what they replace.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from typing import cast

from torch import Tensor

from ...parallel_state.collectives import overlapped
from ..attention.function import mix_in_groups
from ..attention.head_group import HeadGroup, InTransit, Outputs, arrived, by_group, over_routes, room_for_gradients
from ..attention.heads import Heads, group_count
from ..attention.placement import Route
from ..attention.ulysses import by_token, stacked
from ..execution import Context, Execution
from ..ops.linears import Ops
from ..parameters import LayerWeights
from ..spec import Layer, Weights
from ..tiles import Backward, Region, Tiles
from .mixing import Call, Mixing, compressed


class GroupedMixing(Mixing):
    def __init__(self, layer: Layer, weights: LayerWeights, execution: Execution, head_groups: int) -> None:
        groups, self._mixer = execution.groups, layer.mixer
        heads = layer.mixer.heads.over_ranks(groups.tp.size)[groups.tp.rank]
        self.group_count = count = group_count(head_groups, layer.mixer.num_heads, groups.tp.size, groups.sp.size)
        self._groups = [self._group(part, execution) for part in heads.in_groups(count, groups.sp.size)]
        self._overlap, self._tp = execution.memory.overlap_groups, groups.tp
        self._for_heads = weights.for_heads if count > 1 else lambda weights, part: weights
        # Groups that are there for speed share the stream's norm and take no tiles. More groups are there for memory.
        self._for_speed = count > 1 and self._overlap and head_groups <= execution.sp_overlap
        self._is_compressed = count > 1 and bool(
            layer.mixer.compresses or (self._for_speed and layer.mixer_norms.before)
        )
        # These regions run once, before the first group. Every group's projection reads their results.
        self._shared: list[Region] = [execution.region(compressed, layer)] if self._is_compressed else []
        skipped = "column" if layer.mixer.ends_in_matmul else None
        self._projections = {
            group: execution.region(_bound(self._inputs, group.parts, self._is_compressed), layer, skipped)
            for group in self._groups
        }

    @abstractmethod
    def _group(self, heads: Heads, execution: Execution) -> HeadGroup: ...

    @staticmethod
    @abstractmethod
    def _inputs(
        tokens: list[Tensor],
        weights: Weights,
        layer: Layer,
        ops: Ops,
        last_ops: Ops,
        parts: tuple[int, ...],
        is_compressed: bool,
    ) -> list[Tensor]:
        """Returns each input of a group as [parts × tokens, heads of a part, width], ready for the all-to-all."""

    def __call__(self, x: Tensor, weights: Weights, context: Context) -> list[Tensor]:
        tokens = self._tokens(Call(x, weights, context, Tiles(len(x), 0, self._tp.size)))

        def project(group: HeadGroup) -> list[Tensor]:
            inputs = self._projections[group](tokens, self._for_heads(weights, group.heads))
            return list(map(by_token, inputs, group.parts))

        routes = context.routes(self._mixer.window)
        return [mix_in_groups(self._groups, project, routes, lambda group: self._head_weights(weights, group))]

    def forward(self, call: Call) -> tuple[list[Tensor], list[Tensor]]:
        call = self._with_own_tiles(call)
        tokens, routes = self._tokens(call), call.context.routes(self._mixer.window)
        outputs, kept = Outputs(self._groups, routes), []

        def mix(group: HeadGroup, route: Route, inputs: list[Tensor]) -> tuple[list[Tensor], int]:
            weights = group.own(route, self._head_weights(call.weights, group))
            out, *rest = group.forward(route, inputs, weights, keeps=False)
            inputs.clear()
            return [out, *self._keep(rest, kept, routes)], 0

        for group, (out, *rest) in self._by_group(routes, lambda group: [self._send(call, group, tokens)], mix):
            outputs.add(group, out)
            kept += [over_routes(pieces, routes) for pieces in rest]
        return [outputs.whole], kept

    def backward(self, call: Call, grads: list[Tensor], kept: list[Tensor], grad_x: Tensor, totals: Weights) -> None:
        call = self._with_own_tiles(call)
        (x, weights, context, tiles), tokens = call, self._tokens(call)
        routes, grads[:] = context.batch.routes[self._mixer.window], by_group(grads.pop(), self._groups)
        ahead, head_totals = self._ahead(kept, routes), dict[HeadGroup, list[Tensor]]()
        # The groups' gradients meet in the shared regions' results, or else in the stream itself.
        onto, sums = None if self._is_compressed else grad_x, [None] * len(self._shared)
        leading = len(self._shared) + (not self._is_compressed)

        def send(group: HeadGroup) -> list[InTransit]:
            """The gradient goes first, and travels while the inputs are projected again."""
            return [group.to_heads(routes, [grads.pop(0), *ahead.pop(0)]), self._send(call, group, tokens)]

        def differentiate(group: HeadGroup, route: Route, tensors: list[Tensor]) -> tuple[list[Tensor], int]:
            head_weights = self._head_weights(weights, group)
            if group not in head_totals:
                head_totals[group] = room_for_gradients(head_weights)
            grad, own_totals = tensors.pop(0), group.own(route, head_totals[group])
            out, restored = self._restore(group, route, grad, tensors, group.own(route, head_weights), kept)
            tensors.clear()
            return group.backward(route, grad, out, restored, own_totals), group.kv_like

        for group, pieces in self._by_group(routes, send, differentiate):
            grad_inputs = [
                stacked(over_routes(each, routes, parts)) for each, parts in zip(pieces, group.parts, strict=True)
            ]
            own, own_totals = self._for_heads(weights, group.heads), self._for_heads(totals, group.heads)
            self._add_head_gradients(own, head_totals.pop(group), own_totals)
            project = self._projections[group]
            for span, parts in tiles.backward(project, tokens, leading, own, grad_inputs, own_totals, onto):
                sums = [tiles.add(total, span, parts.pop(0)) for total in sums]
            grad_inputs.clear()
        tokens.clear()
        for region in self._shared:
            tiles.add_backward(region, x, weights, [cast(Tensor, sums.pop(0))], totals, grad_x)

    def _keep(self, results: list[Tensor], kept: list[Tensor], routes: list[Route]) -> list[Tensor]:
        """Of what a group gives besides its output, it may add some to `kept`, and send some to the tokens."""
        return []

    def _ahead(self, kept: list[Tensor], routes: list[Route]) -> list[list[Tensor]]:
        """Takes from `kept`, for each group, what travels with the output's gradient."""
        return [[] for _ in self._groups]

    def _restore(
        self,
        group: HeadGroup,
        route: Route,
        grad: Tensor,
        tensors: list[Tensor],
        weights: list[Tensor],
        kept: list[Tensor],
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Returns the `out` and `kept` of a group's backward pass. `tensors` has those of `_ahead`, then the inputs."""
        return None, group.forward(route, tensors, weights, keeps=True)[1:]

    def _head_weights(self, weights: Weights, group: HeadGroup) -> list[Tensor]:
        return self._mixer.head_weights(self._for_heads(weights, group.heads)[self._mixer.name])

    def _add_head_gradients(self, weights: Weights, grads: list[Tensor], totals: Weights) -> None:
        """Takes the gradients of `head_weights` back to the weights that they are made of, if those learn."""

        def region(tokens: list[Tensor], weights: Weights, backward: Backward) -> list[Tensor | None]:
            pairs = zip(self._mixer.head_weights(weights), backward.grads, strict=True)
            learning = {each: grad for each, grad in pairs if each.requires_grad}
            if not learning:
                return [None] * len(backward.sources)
            return [*backward._replace(grads=[*learning.values()]).of([*learning])]

        if grads:
            name = self._mixer.name
            [_] = Tiles(1, 0, 1).backward(cast(Region, region), [], 0, weights[name], grads, totals[name])

    def _with_own_tiles(self, call: Call) -> Call:
        return call._replace(tiles=Tiles(len(call.x), 0, self._tp.size)) if self._for_speed else call

    def _tokens(self, call: Call) -> list[Tensor]:
        """Returns what every group's projection reads."""
        shared = [call.tiles.forward(region, [call.x], call.weights)[0] for region in self._shared]
        return shared if self._is_compressed else [call.x, *shared]

    def _send(self, call: Call, group: HeadGroup, tokens: list[Tensor]) -> InTransit:
        """Projects a group's inputs, and starts them on their way."""
        inputs = call.tiles.forward(self._projections[group], tokens, self._for_heads(call.weights, group.heads))
        inputs = list(map(by_token, inputs, group.parts))
        return group.to_heads(call.context.batch.routes[self._mixer.window], inputs, group.kv_like)

    def _by_group(
        self,
        routes: list[Route],
        send: Callable[[HeadGroup], list[InTransit]],
        work: Callable[[HeadGroup, Route, list[Tensor]], tuple[list[Tensor], int]],
    ) -> Iterator[tuple[HeadGroup, list[list[Tensor]]]]:
        """Yields each group's results, in pieces by route. `work` gives some tensors, and how many have KV heads.

        With `overlap`, a group's inputs travel while the next is projected, and its results while that is mixed.
        """

        def run(group: HeadGroup, arriving: list[InTransit]) -> InTransit:
            return [
                group.to_tokens(route, *work(group, route, [x for each in arriving for x in each[i].wait()]))
                for i, route in enumerate(routes)
            ]

        in_turn = ((group, run(group, send(group))) for group in self._groups)
        for group, leaving in overlapped(self._groups, send, run) if self._overlap else in_turn:
            yield group, arrived(leaving)


@cache
def _bound(inputs: Callable[..., list[Tensor]], parts: tuple[int, ...], is_compressed: bool) -> Region:
    """Equal layers get the same function, and so share compiled code."""

    def region(tokens: list[Tensor], weights: Weights, layer: Layer, ops: Ops, last_ops: Ops) -> list[Tensor]:
        return inputs(tokens, weights, layer, ops, last_ops, parts, is_compressed)

    return region
