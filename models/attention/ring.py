"""Attention over keys that are spread across the ring. A ring of one is a single kernel call."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.collectives import Pending, all_gather, all_to_all, reduce_scatter
from ...parallel_state.layout import within
from ...parallel_state.manager import Group
from .heads import Heads
from .kernels import Gradients, Kernel
from .masks import Mask, RingPlan


class _PointToPoint:
    """In round d each rank reads from the rank d places back, while round d + 1 is on its way.

    Keys come straight from their owner and their gradients go straight back. So only the keys that the masks leave in
    view travel, and no gradient is rounded again at each hop.
    """

    def __init__(self, kv: Tensor, plan: RingPlan, ring: Group) -> None:
        self._kv, self._plan, self._ring = kv, plan, ring
        self._returning: tuple[range, Pending[Tensor]] | None = None

    def rounds(self) -> Iterator[tuple[int, Tensor]]:
        """Yields each rank in turn, this one first, with the keys and values wanted of it."""
        kv, (size, rank) = self._kv, (self._ring.size, self._ring.rank)
        for distance in range(1, size):
            source, reader = (rank - distance) % size, (rank + distance) % size
            offered = self._kv[_as_slice(self._plan.offered[reader])]
            arriving = self._swap(offered, reader, len(self._plan.wanted[source]), source)
            yield (source + 1) % size, kv
            kv = arriving.wait()
        yield (rank + 1) % size, kv

    def give_back(self, source: int, grad: Tensor) -> None:
        if source == self._ring.rank:
            self._grad = grad
            return
        self._receive()
        reader = (2 * self._ring.rank - source) % self._ring.size
        offered = self._plan.offered[reader]
        self._returning = offered, self._swap(grad.to(self._kv.dtype), source, len(offered), reader)

    def gradient(self) -> Tensor:
        self._receive()
        return self._grad

    def _receive(self) -> None:
        if self._returning:
            (keys, grad), self._returning = self._returning, None
            self._grad[_as_slice(keys)] += grad.wait()

    def _swap(self, send: Tensor, to: int, rows: int, source: int) -> Pending[Tensor]:
        # An all-to-all with one non-empty part each way: unlike a send, it is sound when some ranks have nothing.
        ranks = range(self._ring.size)
        return all_to_all(
            send, [len(send) * (r == to) for r in ranks], [rows * (r == source) for r in ranks], self._ring
        )


class _Gathered:
    """All keys arrive in one all-gather, beside the work on this rank's own; their gradients in one reduce-scatter."""

    def __init__(self, kv: Tensor, plan: RingPlan, ring: Group) -> None:
        self._kv, self._plan, self._ring = kv, plan, ring

    def rounds(self) -> Iterator[tuple[int, Tensor]]:
        missing = self._plan.longest_share - len(self._kv)  # The ranks' shares of a placement by document differ.
        arriving = all_gather(F.pad(self._kv, (0, 0, 0, missing)) if missing else self._kv, self._ring)
        yield self._ring.rank, self._kv
        for source, kv in enumerate(arriving.wait().chunk(self._ring.size)):
            if source != self._ring.rank:
                yield source, kv[_as_slice(self._plan.wanted[source])]

    def give_back(self, source: int, grad: Tensor) -> None:
        if source == self._ring.rank:
            self._grads = grad.new_zeros(self._ring.size, self._plan.longest_share, *grad.shape[1:])
        self._grads[source, _as_slice(self._plan.wanted[source])] = grad

    def gradient(self) -> Tensor:
        return reduce_scatter(self._grads.flatten(0, 1), self._ring).wait()[: len(self._kv)]


class RingAttention:
    """Attention for the heads that this rank holds after the exchange."""

    def __init__(self, heads: Heads, kernel: Kernel, ring: Group, mode: str, output_size: int | None = None) -> None:
        """By default a head of the output is as wide as one of Q."""
        self._runs, self._kernel, self._ring, self._output_size = heads.uniform_runs(), kernel, ring, output_size
        self._transport = {"p2p": _PointToPoint, "all_gather": _Gathered}[mode]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, plan: RingPlan) -> tuple[Tensor, Tensor]:
        wide, shape = torch.promote_types(q.dtype, torch.float32), (*q.shape[:2], self._output_size or q.shape[2])
        if self._has_no_work(q):
            return q.new_empty(shape), q.new_empty(q.shape[1], len(q), dtype=wide)
        if self._ring.size == 1:
            return self._forward(q, k, v, plan.blocks[0][0].mask)
        out = q.new_zeros(shape, dtype=wide)
        lse = out.new_full((q.shape[1], len(q)), -torch.inf)
        for source, kv in self._transport(_packed(k, v), plan, self._ring).rounds():
            for block in plan.blocks[source]:
                rows, keys = _as_slice(block.queries), within(block.keys, plan.wanted[source])
                block_out, block_lse = self._forward(q[rows], *_unpacked(kv[keys], k, v), block.mask)
                out[rows].lerp_(block_out.to(out.dtype), (block_lse - lse[:, rows]).sigmoid().T[..., None])
                lse[:, rows] = torch.logaddexp(lse[:, rows], block_lse)
        return out.to(q.dtype), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, plan: RingPlan
    ) -> Gradients:
        if self._has_no_work(q):
            return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        if self._ring.size == 1:
            return self._backward(grad, q, k, v, out, lse, plan.blocks[0][0].mask)
        transport = self._transport(_packed(k, v), plan, self._ring)
        dq = q.new_zeros(q.shape, dtype=torch.promote_types(q.dtype, torch.float32))
        for source, kv in transport.rounds():
            dkv = dq.new_zeros(kv.shape)
            for block in plan.blocks[source]:
                rows, keys = _as_slice(block.queries), within(block.keys, plan.wanted[source])
                parts = self._backward(
                    grad[rows], q[rows], *_unpacked(kv[keys], k, v), out[rows], lse[:, rows], block.mask
                )
                for total, part in zip((dq[rows], *_unpacked(dkv[keys], k, v)), parts, strict=True):
                    total += part
            transport.give_back(source, dkv)
        dk, dv = _unpacked(transport.gradient().to(k.dtype), k, v)
        return dq.to(q.dtype), dk, dv

    def _has_no_work(self, q: Tensor) -> bool:
        """A rank without tokens still joins the ring's collectives. One without heads is in a ring of its like."""
        return not self._runs or (self._ring.size == 1 and not len(q))

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        parts = [self._kernel.forward(q[:, qs], k[:, ks], v[:, ks], mask) for qs, ks in self._runs]
        outs, lses = zip(*parts, strict=True)
        return _join(outs, dim=1), _join(lses, dim=0)

    def _backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        parts = [
            self._kernel.backward(grad[:, qs], q[:, qs], k[:, ks], v[:, ks], out[:, qs], lse[qs], mask)
            for qs, ks in self._runs
        ]
        dq, dk, dv = (_join(runs, dim=1) for runs in zip(*parts, strict=True))
        return dq, dk, dv


def _packed(k: Tensor, v: Tensor) -> Tensor:
    """Returns one message, with a row for each token. K and V may differ in width."""
    return torch.cat([k.flatten(1), v.flatten(1)], dim=1)


def _unpacked(kv: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns views with heads like those of `k` and `v`."""
    keys, values = kv.split([k.shape[1:].numel(), v.shape[1:].numel()], dim=1)
    return keys.unflatten(1, k.shape[1:]), values.unflatten(1, v.shape[1:])


def _join(parts: tuple[Tensor, ...], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
