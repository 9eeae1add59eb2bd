"""Collectives along the first axis. Each starts at once and returns a `Pending`, so that work can go on beside it.

Gloo's own all-gather and reduce-scatter are several times slower than its broadcast and all-to-all, so on a CPU they
are built from those.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .layout import overlap, within
from .manager import Group

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")

# torch 2.13 renamed these, and 2.11 lacks the new names.
native_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
native_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending(Generic[T]):
    """A result in transit. `wait` gives it once, and lets go of the buffers."""

    def __init__(self, finish: Callable[[], T], works: Sequence[Any] = ()) -> None:
        self._finish, self._works = finish, works

    def wait(self) -> T:
        for work in self._works:
            work.wait()
        finish = self._finish
        work = None  # A work holds its send buffer, which should go before `finish` allocates.
        del self._finish, self._works
        return finish()

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        return Pending(lambda: function(self.wait()))


def ready(value: T) -> Pending[T]:
    return Pending(lambda: value)


def overlapped(items: Sequence[T], send: Callable[[T], U], work: Callable[[T, U], V]) -> Iterator[tuple[T, V]]:
    """Yields each item with what its `work` has sent back, once the next item's work has been started.

    So while one item is worked on, the next one's inputs arrive and the last one's results return.
    """
    arriving, leaving = [send(items[0])], list[V]()
    for i, item in enumerate(items):
        if i + 1 < len(items):
            arriving.append(send(items[i + 1]))
        leaving.append(work(item, arriving.pop(0)))
        if i:
            yield items[i - 1], leaving.pop(0)
    yield items[-1], leaving.pop()


def all_to_all(send: Tensor, send_sizes: list[int], receive_sizes: list[int], group: Group) -> Pending[Tensor]:
    """Sends the next `send_sizes[r]` rows to each rank r. Its adjoint is itself, with the sizes swapped."""
    if group.size == 1:
        return ready(send)
    received = send.new_empty(sum(receive_sizes), *send.shape[1:])
    work = dist.all_to_all_single(
        received, send.contiguous(), receive_sizes, send_sizes, group.process_group, async_op=True
    )
    return Pending(lambda: received, [work])


def all_gather(part: Tensor, group: Group, out: Tensor | None = None) -> Pending[Tensor]:
    """Returns every rank's part, end to end. Its adjoint is `reduce_scatter`."""
    if group.size == 1:
        return ready(part)
    whole = part.new_empty(group.size * len(part), *part.shape[1:]) if out is None else out
    if part.is_cpu:
        parts = whole.chunk(group.size)
        parts[group.rank].copy_(part)
        works = [dist.broadcast(p, group=group.process_group, group_src=r, async_op=True) for r, p in enumerate(parts)]
    else:
        works = [native_all_gather(whole, part.contiguous(), group=group.process_group, async_op=True)]
    return Pending(lambda: whole, works)


def reduce_scatter(whole: Tensor, group: Group, out: Tensor | None = None) -> Pending[Tensor]:
    """Returns this rank's part of the sum over ranks. Its adjoint is `all_gather`."""
    if group.size == 1:
        return ready(whole)
    rows = len(whole) // group.size
    part = whole.new_empty(rows, *whole.shape[1:]) if out is None else out
    if whole.is_cpu:
        terms = all_to_all(whole, [rows] * group.size, [rows] * group.size, group)
        return terms.then(lambda received: torch.sum(received.unflatten(0, (group.size, rows)), 0, out=part))
    work = native_reduce_scatter(part, whole.contiguous(), group=group.process_group, async_op=True)
    return Pending(lambda: part, [work])


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Sums over the ranks, in place."""
    if group.size > 1:
        dist.all_reduce(x, group=group.process_group)
    return x


def all_reduce_max(x: Tensor, group: Group) -> Tensor:
    """Returns the largest values over the ranks. A NaN counts as infinite, since a backend's maximum may drop it."""
    x = x.nan_to_num(torch.inf, torch.inf, -torch.inf)
    if group.size > 1:
        dist.all_reduce(x, dist.ReduceOp.MAX, group.process_group)
    return x


def broadcast(x: Tensor, source: int, group: Group) -> Pending[Tensor]:
    """Overwrites `x` with that of the group's rank `source`."""
    if group.size == 1 or not x.numel():
        return ready(x)
    return Pending(lambda: x, [dist.broadcast(x, group=group.process_group, group_src=source, async_op=True)])


def start_all_reduce(x: Tensor, group: Group) -> Pending[Tensor]:
    """Sums over the ranks, in place, beside other work."""
    works = [dist.all_reduce(x, group=group.process_group, async_op=True)] if group.size > 1 else []
    return Pending(lambda: x, works)


def assemble(parts: Sequence[Tensor], spans: Sequence[range], whole: range, dim: int) -> Tensor:
    """Joins parts that cover `whole` in order. Where parts overlap they are summed, in fp32."""
    if sum(map(len, spans)) == len(whole):
        return torch.cat(list(parts), dim)
    shape = list(parts[0].shape)
    shape[dim] = len(whole)
    total = parts[0].new_zeros(shape, dtype=torch.promote_types(parts[0].dtype, torch.float32))
    for part, span in zip(parts, spans, strict=True):
        total.movedim(dim, 0)[within(span, whole)] += part.movedim(dim, 0)
    return total.to(parts[0].dtype)


def regroup(rows: Tensor, have: Sequence[range], want: Sequence[range], group: Group) -> Tensor:
    """Rank r holds rows `have[r]` of a tensor and gets rows `want[r]`. Its adjoint is itself, with the two swapped."""
    sent = [overlap(have[group.rank], span) for span in want]
    received = [overlap(want[group.rank], span) for span in have]
    sizes = [len(span) for span in received]
    send = torch.cat([rows[within(span, have[group.rank])] for span in sent])
    parts = all_to_all(send, [len(span) for span in sent], sizes, group).wait().split(sizes)
    return assemble(parts, received, want[group.rank], dim=0)


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.adjoint = adjoint
        return function(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grads[0]), None, None


def differentiable(x: Tensor, function: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a linear collective so that autograd sends its gradient through `adjoint`."""
    return _WithAdjoint.apply(x, function, adjoint)  # pyright: ignore[reportReturnType]
