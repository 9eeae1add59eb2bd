"""Groups of heads, through their all-to-alls and whatever mixes them, as one differentiable function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor

from .head_group import HeadGroup, InTransit, Outputs, arrived, by_group, over_routes, room_for_gradients
from .placement import Route
from .ulysses import parts_of


def mix_in_groups(
    groups: Sequence[HeadGroup],
    project: Callable[[HeadGroup], list[Tensor]],
    routes: Sequence[Route],
    weights: Callable[[HeadGroup], list[Tensor]] = lambda group: [],
) -> Tensor:
    """Each group's exchanges run beside the next group's projection and mixing.

    Autograd takes the three stages in the opposite order, so the backward pass overlaps in the same way. It knows
    nothing of tensors in transit: an empty ticket stands for them.
    """
    trips = [_Trip(group, routes) for group in groups]
    tickets = [_Send.apply(trip, *project(trip.group)) for trip in trips]
    tickets = [_Mix.apply(trip, ticket, *weights(trip.group)) for trip, ticket in zip(trips, tickets, strict=True)]
    return cast(Tensor, _Receive.apply(trips, *tickets))


@dataclass
class _Trip:
    group: HeadGroup
    routes: Sequence[Route]
    in_transit: InTransit = field(init=False)
    # The output of tokens that stayed is saved once, with the tokens. The backward pass hands it over here.
    stayed: list[Tensor] = field(default_factory=list)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, *inputs: Tensor) -> Tensor:
        ctx.trip, ctx.parts = trip, [parts_of(x) for x in inputs]
        trip.in_transit = trip.group.to_heads(trip.routes, [x.detach() for x in inputs], trip.group.kv_like)
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *tickets: Tensor) -> tuple[Tensor | None, ...]:
        by_tensor = zip(arrived(ctx.trip.in_transit), ctx.parts, strict=True)
        return None, *(over_routes(pieces, ctx.trip.routes, parts) for pieces, parts in by_tensor)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, ticket: Tensor, *weights: Tensor) -> Tensor:
        group, saved, ctx.counts = trip.group, list[Tensor | None](weights), [len(weights)]
        for i, route in enumerate(trip.routes):
            own, keeps = group.own(route, weights), ctx.needs_input_grad[1]
            out, *kept = group.forward(route, trip.in_transit[i].wait(), own, keeps)
            saved += [out if group.needs_output and not route.stays else None, *kept]
            ctx.counts.append(1 + len(kept))
            trip.in_transit[i] = group.to_tokens(route, [out])
        ctx.save_for_backward(*saved)
        ctx.trip = trip
        return ticket.clone()

    @staticmethod
    def backward(ctx: Any, *tickets: Tensor) -> tuple[Tensor | None, ...]:
        trip: _Trip = ctx.trip
        group, saved = trip.group, iter(ctx.saved_tensors)
        weights, *by_route = (list(islice(saved, count)) for count in ctx.counts)
        totals = room_for_gradients(weights)
        for i, (route, (out, *kept)) in enumerate(zip(trip.routes, by_route, strict=True)):
            out = trip.stayed.pop(0) if group.needs_output and route.stays else out
            grads = group.backward(route, trip.in_transit[i].wait()[0], out, kept, group.own(route, totals))
            trip.in_transit[i] = group.to_tokens(route, grads, group.kv_like)
        return None, tickets[0], *totals


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trips: list[_Trip], *tickets: Tensor) -> Tensor:
        outputs = Outputs([trip.group for trip in trips], trips[0].routes)
        for trip in trips:
            outputs.add(trip.group, arrived(trip.in_transit)[0])
        out, ctx.trips = outputs.whole.detach(), trips
        if trips[0].group.needs_output and any(route.stays for route in trips[0].routes):
            ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        trips: list[_Trip] = ctx.trips
        groups = [trip.group for trip in trips]
        for out in ctx.saved_tensors:
            for trip, own in zip(trips, by_group(out.detach(), groups), strict=True):
                trip.stayed = [own[route.rows] for route in trip.routes if route.stays]
        for trip, grad in reversed(list(zip(trips, by_group(grads[0].contiguous(), groups), strict=True))):
            trip.in_transit = trip.group.to_heads(trip.routes, [grad])
        return None, *(grads[0].new_empty(0) for _ in trips)
