"""A group of heads on its way from the ranks that hold its tokens to those that mix them, and back.

A rank's tokens take one route or several, each with an all-to-all and kernel calls of its own. The narrowest comes
first, so that the others travel while it is mixed.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ...parallel_state.collectives import Pending
from ...parallel_state.layout import within
from ...parallel_state.manager import Group
from .heads import Heads
from .placement import Route
from .ulysses import AllToAll, HeadSplit, by_token, copy_heads, parts_of, together

InTransit = list[Pending[list[Tensor]]]  # Each route has some tensors on their way.


class HeadGroup(ABC):
    """A subclass says what a rank does with its share of the heads, once it has all of a route's tokens."""

    query_like: int  # This many of its inputs have a head for each of the group's.
    kv_like = 0  # This many more have KV heads.
    needs_output = False  # `backward` reads it.

    def __init__(self, heads: Heads, sp: Group, ring: Group) -> None:
        self.heads, self._sp, self._ring = heads, sp, ring
        self._all_to_alls: dict[range, AllToAll] = {}
        widest = self._all_to_all(range(sp.size))
        # With its heads in so many parts, each input needs no packing.
        self.parts = (widest.query.parts,) * self.query_like + (widest.kv.parts,) * self.kv_like

    @abstractmethod
    def forward(self, route: Route, inputs: list[Tensor], weights: list[Tensor], keeps: bool) -> list[Tensor]:
        """Returns the output and then, at least if it `keeps`, what `backward` needs. It runs without autograd.

        `weights` are the mixer's `head_weights`, as `own` gives them.
        """

    @abstractmethod
    def backward(
        self, route: Route, grad: Tensor, out: Tensor | None, kept: list[Tensor], totals: list[Tensor]
    ) -> list[Tensor]:
        """Returns the inputs' gradients, and adds the weights' to `totals`."""

    def own(self, route: Route, by_head: Sequence[Tensor]) -> list[Tensor]:
        """Returns views of the rows, one for each head of the group, that this rank mixes with."""
        return [x[within(self._own_heads(route).query, self.heads.query)] for x in by_head]

    def to_heads(self, routes: Sequence[Route], tensors: list[Tensor], kv_like: int = 0) -> InTransit:
        """The last `kv_like` tensors have KV heads. It empties `tensors` before it makes any receive buffer."""
        messages = [
            [(each, each.packed(_rows(x, route))) for each, x in self._with_splits(route, tensors, kv_like)]
            for route in routes
        ]
        tensors.clear()
        return [
            together([each.to_heads(packed, route.counts) for each, packed in own])
            for route, own in zip(routes, messages, strict=True)
        ]

    def to_tokens(self, route: Route, tensors: Sequence[Tensor], kv_like: int = 0) -> Pending[list[Tensor]]:
        return together([each.to_tokens(x, route.counts) for each, x in self._with_splits(route, tensors, kv_like)])

    def _own_heads(self, route: Route) -> Heads:
        return self._all_to_all(route.ranks).own

    def _ring_of(self, route: Route) -> Group:
        return self._ring if route.plan.ring_size > 1 else Group()

    def _with_splits(self, route: Route, tensors: Sequence[Tensor], kv_like: int) -> list[tuple[HeadSplit, Tensor]]:
        query_like = len(tensors) - kv_like
        return self._all_to_all(route.ranks).with_splits(tensors[:query_like], tensors[query_like:])

    def _all_to_all(self, ranks: range) -> AllToAll:
        if ranks not in self._all_to_alls:
            self._all_to_alls[ranks] = AllToAll(self.heads, self._sp, ranks)
        return self._all_to_alls[ranks]


def room_for_gradients(weights: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in weights]


def _rows(x: Tensor, route: Route) -> Tensor:
    """Tokens that stay are copied, since a view would keep the others alive."""
    rows = x[route.rows]
    return rows.clone(memory_format=torch.contiguous_format) if route.stays and len(rows) < len(x) else rows


def arrived(in_transit: InTransit) -> list[list[Tensor]]:
    """Returns each tensor's pieces, by route."""
    return [list(pieces) for pieces in zip(*(each.wait() for each in in_transit), strict=True)]


def over_routes(pieces: list[Tensor], routes: Sequence[Route], parts: int = 1) -> Tensor:
    """Returns all of this rank's tokens, with the heads in so many contiguous parts. It empties `pieces`."""
    first = pieces[0]
    if len(pieces) == 1 and parts_of(first) == parts:
        return pieces.pop() if parts > 1 else pieces.pop().flatten(1, -2)
    heads = first.shape[1:-1].numel()
    whole = by_token(first.new_empty(parts * routes[-1].rows.stop, heads // parts, first.shape[-1]), parts)
    for route in routes:
        copy_heads(whole[route.rows], pieces.pop(0))
    return whole


class Outputs:
    """Gathers the groups' outputs in one tensor, in the same copy that takes them out of the receive buffers."""

    def __init__(self, groups: Sequence[HeadGroup], routes: Sequence[Route]) -> None:
        self._heads, self._routes = range(groups[0].heads.query.start, groups[-1].heads.query.stop), routes
        self.whole: Tensor

    def add(self, group: HeadGroup, pieces: list[Tensor]) -> None:
        """It takes the groups in order, and empties `pieces`."""
        if group.heads.query == self._heads:
            self.whole = over_routes(pieces, self._routes)
            return
        if group.heads.query.start == self._heads.start:
            self.whole = pieces[0].new_empty(self._routes[-1].rows.stop, len(self._heads), pieces[0].shape[-1])
        for route in self._routes:
            copy_heads(self.whole[route.rows, within(group.heads.query, self._heads)], pieces.pop(0))


def by_group(x: Tensor, groups: Sequence[HeadGroup]) -> list[Tensor]:
    return list(x.split([len(group.heads.query) for group in groups], dim=1))
