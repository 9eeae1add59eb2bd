"""Exchange, ring and kernel as one differentiable function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from ...parallel_state.collectives import Pending
from ...parallel_state.manager import Group
from .heads import Heads
from .kernels import Kernel
from .masks import RingPlan
from .ring import RingAttention
from .ulysses import AllToAll


class Attention:
    """Causal attention for a set of heads whose tokens are spread over sp and the ring."""

    def __init__(self, heads: Heads, kernel: Kernel, sp: Group, ring: Group, ring_mode: str = "p2p") -> None:
        self.heads = heads
        self.all_to_all = AllToAll(heads, sp)
        self.ring = RingAttention(self.all_to_all.own, kernel, ring, ring_mode)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: RingPlan) -> Tensor:
        """Takes and returns tensors of [this rank's tokens, heads, head_size]."""
        return attend_in_groups([self], lambda _: [q, k, v], plan)[0]


def attend_in_groups(
    groups: Sequence[Attention], project: Callable[[Attention], list[Tensor]], plan: RingPlan
) -> list[Tensor]:
    """Each group's exchanges run beside the next group's projection and attention.

    Autograd takes the three stages in the opposite order, so the backward pass overlaps in the same way. It knows
    nothing of tensors in transit: an empty ticket stands for them.
    """
    trips = [_Trip(group, plan) for group in groups]
    tickets = [_Send.apply(trip, *project(trip.attention)) for trip in trips]
    tickets = [_Attend.apply(trip, ticket) for trip, ticket in zip(trips, tickets, strict=True)]
    return [cast(Tensor, _Receive.apply(trip, ticket)) for trip, ticket in zip(trips, tickets, strict=True)]


@dataclass
class _Trip:
    attention: Attention
    plan: RingPlan
    in_transit: Pending[list[Tensor]] = field(init=False)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.trip, trip.in_transit = trip, trip.attention.all_to_all.to_heads([q.detach()], [k.detach(), v.detach()])
        return q.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *tickets: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.trip.in_transit.wait()


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, ticket: Tensor) -> Tensor:
        q, k, v = trip.in_transit.wait()
        out, lse = trip.attention.ring.forward(q, k, v, trip.plan)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.trip, trip.in_transit = trip, trip.attention.all_to_all.to_tokens([out], [])
        return ticket.clone()

    @staticmethod
    def backward(ctx: Any, *tickets: Tensor) -> tuple[None, Tensor]:
        trip: _Trip = ctx.trip
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = trip.attention.ring.backward(trip.in_transit.wait()[0], q, k, v, out, lse, trip.plan)
        trip.in_transit = trip.attention.all_to_all.to_tokens([dq], [dk, dv])
        return None, tickets[0]


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, ticket: Tensor) -> Tensor:
        ctx.trip = trip
        return trip.in_transit.wait()[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        ctx.trip.in_transit = ctx.trip.attention.all_to_all.to_heads([grads[0].contiguous()], [])
        return None, grads[0].new_empty(0)
