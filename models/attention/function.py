"""All-to-all, ring and kernel as one differentiable function.

A rank's tokens take one route or several, each with an all-to-all and kernel calls of its own. The narrowest comes
first, so that the others travel while it is attended.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor

from ...parallel_state.collectives import Pending
from ...parallel_state.layout import within
from ...parallel_state.manager import Group
from .heads import Heads
from .kernels import Kernel
from .masks import RingPlan
from .placement import Route
from .ring import RingAttention
from .ulysses import AllToAll, HeadSplit, by_token, copy_heads, parts_of, together

InTransit = list[Pending[list[Tensor]]]  # Each route has some tensors on their way.


class Attention:
    """Causal attention for a set of heads whose tokens are spread over sp and the ring."""

    def __init__(self, heads: Heads, kernel: Kernel, sp: Group, ring: Group, ring_mode: str = "p2p") -> None:
        self.heads, self._kernel, self._sp, self._ring, self._ring_mode = heads, kernel, sp, ring, ring_mode
        self._all_to_alls: dict[range, AllToAll] = {}
        widest = self._all_to_all(range(sp.size))
        self.parts = widest.query.parts, widest.kv.parts, widest.kv.parts  # In so many, Q, K and V need no packing.

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: RingPlan) -> Tensor:
        """Takes and returns tensors of [this rank's tokens, heads, head_size]. All the tokens take the widest route."""
        route = Route(slice(0, len(q)), range(self._sp.size), [len(q)] * self._sp.size, plan)
        return attend_in_groups([self], lambda _: [q, k, v], [route])

    def on(self, route: Route) -> RingAttention:
        ring = self._ring if route.plan.ring_size > 1 else Group()
        return RingAttention(self._all_to_all(route.ranks).own, self._kernel, ring, self._ring_mode)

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

    def _with_splits(self, route: Route, tensors: Sequence[Tensor], kv_like: int) -> list[tuple[HeadSplit, Tensor]]:
        query_like = len(tensors) - kv_like
        return self._all_to_all(route.ranks).with_splits(tensors[:query_like], tensors[query_like:])

    def _all_to_all(self, ranks: range) -> AllToAll:
        if ranks not in self._all_to_alls:
            self._all_to_alls[ranks] = AllToAll(self.heads, self._sp, ranks)
        return self._all_to_alls[ranks]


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

    def __init__(self, groups: Sequence[Attention], routes: Sequence[Route]) -> None:
        self._heads, self._routes = range(groups[0].heads.query.start, groups[-1].heads.query.stop), routes
        self.whole: Tensor

    def add(self, group: Attention, pieces: list[Tensor]) -> None:
        """It takes the groups in order, and empties `pieces`."""
        if group.heads.query == self._heads:
            self.whole = over_routes(pieces, self._routes)
            return
        if group.heads.query.start == self._heads.start:
            self.whole = pieces[0].new_empty(self._routes[-1].rows.stop, len(self._heads), pieces[0].shape[-1])
        for route in self._routes:
            copy_heads(self.whole[route.rows, within(group.heads.query, self._heads)], pieces.pop(0))


def by_group(x: Tensor, groups: Sequence[Attention]) -> list[Tensor]:
    return list(x.split([len(group.heads.query) for group in groups], dim=1))


def attend_in_groups(
    groups: Sequence[Attention], project: Callable[[Attention], list[Tensor]], routes: Sequence[Route]
) -> Tensor:
    """Each group's exchanges run beside the next group's projection and attention.

    Autograd takes the three stages in the opposite order, so the backward pass overlaps in the same way. It knows
    nothing of tensors in transit: an empty ticket stands for them.
    """
    trips = [_Trip(group, routes) for group in groups]
    tickets = [_Send.apply(trip, *project(trip.attention)) for trip in trips]
    tickets = [_Attend.apply(trip, ticket) for trip, ticket in zip(trips, tickets, strict=True)]
    return cast(Tensor, _Receive.apply(trips, *tickets))


@dataclass
class _Trip:
    attention: Attention
    routes: Sequence[Route]
    in_transit: InTransit = field(init=False)
    # The output of tokens that stayed is saved once, with the tokens. The backward pass hands it over here.
    stayed: list[Tensor] = field(default_factory=list)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, *qkv: Tensor) -> Tensor:
        ctx.trip, ctx.parts = trip, [parts_of(x) for x in qkv]
        trip.in_transit = trip.attention.to_heads(trip.routes, [x.detach() for x in qkv], kv_like=2)
        return qkv[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *tickets: Tensor) -> tuple[Tensor | None, ...]:
        by_tensor = zip(arrived(ctx.trip.in_transit), ctx.parts, strict=True)
        return None, *(over_routes(pieces, ctx.trip.routes, parts) for pieces, parts in by_tensor)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, ticket: Tensor) -> Tensor:
        saved: list[Tensor | None] = []
        for i, route in enumerate(trip.routes):
            q, k, v = trip.in_transit[i].wait()
            out, lse = trip.attention.on(route).forward(q, k, v, route.plan)
            saved += [q, k, v, None if route.stays else out, lse]
            trip.in_transit[i] = trip.attention.to_tokens(route, [out])
        ctx.save_for_backward(*saved)
        ctx.trip = trip
        return ticket.clone()

    @staticmethod
    def backward(ctx: Any, *tickets: Tensor) -> tuple[None, Tensor]:
        trip: _Trip = ctx.trip
        saved = iter(ctx.saved_tensors)
        for i, route in enumerate(trip.routes):
            q, k, v, out, lse = islice(saved, 5)
            out = trip.stayed.pop(0) if route.stays else out
            grads = trip.attention.on(route).backward(trip.in_transit[i].wait()[0], q, k, v, out, lse, route.plan)
            trip.in_transit[i] = trip.attention.to_tokens(route, grads, kv_like=2)
        return None, tickets[0]


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trips: list[_Trip], *tickets: Tensor) -> Tensor:
        outputs = Outputs([trip.attention for trip in trips], trips[0].routes)
        for trip in trips:
            outputs.add(trip.attention, arrived(trip.in_transit)[0])
        out, ctx.trips = outputs.whole.detach(), trips
        if any(route.stays for route in trips[0].routes):
            ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        trips: list[_Trip] = ctx.trips
        groups = [trip.attention for trip in trips]
        for out in ctx.saved_tensors:
            for trip, own in zip(trips, by_group(out.detach(), groups), strict=True):
                trip.stayed = [own[route.rows] for route in trip.routes if route.stays]
        for trip, grad in reversed(list(zip(trips, by_group(grads[0].contiguous(), groups), strict=True))):
            trip.in_transit = trip.attention.to_heads(trip.routes, [grad])
        return None, *(grads[0].new_empty(0) for _ in trips)
