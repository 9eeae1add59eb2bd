"""Gated delta attention for a group of heads whose tokens are spread over sp and the ring.

A piece of a document maps the state that enters it to `transition @ state + own`. Every ring rank works out that map
for its pieces at once, and the maps are gathered, so no rank waits for a neighbour's state. Besides them only the
convolution's last few inputs travel. Neither grows with the length.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.collectives import all_gather, differentiable, reduce_scatter
from ...parallel_state.manager import Group
from ..attention.head_group import HeadGroup
from ..attention.heads import Heads
from ..attention.masks import RingPlan
from ..attention.placement import Route
from ..mixers.gated_delta import GatedDelta
from .convolution import Convolving, kernel_inputs
from .documents import Documents
from .kernels import DeltaInputs, DeltaKernel
from .runs import Run, Runs, runs_of

_PLANNED = WeakKeyDictionary[RingPlan, tuple[Runs, list[Documents]]]()  # A micro-batch's layers share these.


class DeltaGroup(HeadGroup):
    """Autograd differentiates its work in a graph of its own. It keeps that graph's root and then its leaves."""

    query_like = 2

    def __init__(
        self, heads: Heads, mixer: GatedDelta, kernel: DeltaKernel, sp: Group, ring: Group, convolving: Convolving
    ) -> None:
        super().__init__(heads, sp, ring)
        self._mixer, self._kernel, self._convolving = mixer, kernel, convolving

    def forward(self, route: Route, inputs: list[Tensor], weights: list[Tensor], keeps: bool) -> list[Tensor]:
        wide = torch.promote_types(inputs[0].dtype, torch.float32)
        leaves = [x.detach().requires_grad_(keeps) for x in (*inputs, *(weight.to(wide) for weight in weights))]
        with torch.set_grad_enabled(keeps):
            out, *gathered = self._mix(route, leaves[0], leaves[1], leaves[2:])
            return [out.detach(), _root(out, gathered), *leaves] if keeps else [out]

    def backward(
        self, route: Route, grad: Tensor, out: Tensor | None, kept: list[Tensor], totals: list[Tensor]
    ) -> list[Tensor]:
        root, *leaves = kept
        grad_qkv, grad_ba, *terms = torch.autograd.grad(root, leaves, grad, materialize_grads=True)
        for total, term in zip(totals, terms, strict=True):
            total += term
        return [grad_qkv, grad_ba]

    def _mix(self, route: Route, qkv: Tensor, ba: Tensor, weights: list[Tensor]) -> list[Tensor]:
        """Returns the output, and then what it has gathered over the ring."""
        mixer, ring, (tokens, heads, channels) = self._mixer, self._ring_of(route), qkv.shape
        (runs, slots), documents = _planned(route.plan, qkv.device)
        nothing = qkv[..., :1].expand(-1, -1, mixer.head_dim)
        if not heads:  # The other ranks of its ring have none either.
            return [nothing]
        lengths, halo = [run.cu_seqlens[-1] for run in runs], mixer.taps - 1
        qkvs, bas = (x.split(lengths) if len(runs) > 1 else [x][: len(runs)] for x in (qkv, ba))
        gather = partial(_gather, slots=slots, ring=ring, anchor=weights[0])

        ends = [_last(x, halo) for x, run in zip(qkvs, runs, strict=True) if run.hands_over]
        all_ends, outputs, maps, ending = gather(ends, qkv.new_zeros(halo, heads, channels)), [], [], None
        for run, own, x, scalars in zip(runs, documents, qkvs, bas, strict=True):
            before = [_last(all_ends[each.slot], min(halo, len(each.tokens))) for each in run.earlier[-halo:]]
            before = _last(torch.cat([x.detach()[:0], *before]), halo)
            inputs = kernel_inputs(x, scalars, before, own.positions, weights, mixer.key_dim, self._convolving)
            if run.earlier or run.hands_over:
                out, last = self._from_any_state(inputs, widens=bool(run.earlier))
                maps += [last] * run.hands_over
            else:
                out = self._kernel.documents(inputs, own)
            outputs.append(out)
            if route.keep_state and run is runs[-1] and not ring.rank:  # The first ring rank has the stream's end.
                ending = inputs, _last(torch.cat([before, x[-mixer.taps :]]), halo)

        shape = heads * mixer.values_per_key, mixer.key_dim, mixer.value_dim + mixer.key_dim
        all_maps = gather(maps, weights[0].new_zeros(shape))
        if route.keep_state and ending:
            inputs, last_inputs = ending
            route.keep_state(self._own_heads(route), [last_inputs, self._last_state(inputs, runs[-1], all_maps)])
        outputs = [self._completed(out, run, all_maps) for out, run in zip(outputs, runs, strict=True)]
        out = nothing if not outputs else outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return [out.reshape(tokens, heads, mixer.head_dim), *all_ends[:1], *all_maps[:1]]

    def _from_any_state(self, inputs: DeltaInputs, widens: bool) -> tuple[Tensor, Tensor]:
        """Returns a piece's output and last state from a state of zeros, each beside its factor on the true state.

        The rule is linear in the state and the values together. So further columns, with values of zero and a first
        state that is the identity, give those factors. A document's first piece needs none.
        """
        key_dim, (_, heads, value_dim) = self._mixer.key_dim, inputs.v.shape
        if not widens:
            out, last = self._kernel.segment(inputs, inputs.g.new_zeros(heads, key_dim, value_dim))
            return out, F.pad(last, (0, key_dim))
        identity = torch.eye(key_dim, dtype=inputs.g.dtype, device=inputs.g.device).expand(heads, -1, -1)
        return self._kernel.segment(inputs._replace(v=F.pad(inputs.v, (0, key_dim))), F.pad(identity, (value_dim, 0)))

    def _completed(self, out: Tensor, run: Run, maps: list[Tensor]) -> Tensor:
        """Adds what the state that enters a run gives to its output."""
        if not run.earlier:
            return out
        own, factor = self._split(out.transpose(0, 1))
        return torch.baddbmm(own, factor, self._entering_state(run, maps).to(out.dtype)).transpose(0, 1)

    def _last_state(self, inputs: DeltaInputs, run: Run, maps: list[Tensor]) -> Tensor:
        """Returns the state after a run's last document."""
        zeros = inputs.g.new_zeros(inputs.g.shape[1], self._mixer.key_dim, self._mixer.value_dim)
        document = DeltaInputs(*(x[run.cu_seqlens[-2] :] for x in inputs))
        return self._kernel.segment(document, self._entering_state(run, maps).contiguous() if run.earlier else zeros)[1]

    def _entering_state(self, run: Run, maps: list[Tensor]) -> Tensor:
        (state, _), *later = (self._split(maps[each.slot]) for each in run.earlier)
        for own, transition in later:
            state = torch.baddbmm(own, transition, state)
        return state

    def _split(self, widened: Tensor) -> tuple[Tensor, ...]:
        """Returns what a piece gives from a state of zeros, and its factor on the true state."""
        return widened.split([self._mixer.value_dim, self._mixer.key_dim], dim=2)


def _planned(plan: RingPlan, device: torch.device) -> tuple[Runs, list[Documents]]:
    if plan not in _PLANNED:
        runs = runs_of(plan.cu_seqlens, plan.shares, plan.rank)
        _PLANNED[plan] = runs, [Documents(run.cu_seqlens, device, run.first_position) for run in runs.own]
    return _PLANNED[plan]


def _last(x: Tensor, rows: int) -> Tensor:
    """Returns so many last rows, with zeros before them if there are too few."""
    return F.pad(x, (0, 0, 0, 0, rows - len(x), 0))


def _gather(own: list[Tensor], blank: Tensor, slots: int, ring: Group, anchor: Tensor) -> list[Tensor]:
    """Returns the slots of all the ranks. Through `anchor`, a rank that fills none still joins the backward pass.

    Autograd runs newer nodes first, so all ranks take their gathers back in the same order.
    """
    if not slots:
        return []
    sent = torch.stack([*own, *[blank + anchor[:0].sum().to(blank.dtype)] * (slots - len(own))])
    return list(differentiable(sent, lambda x: all_gather(x, ring).wait(), lambda x: reduce_scatter(x, ring).wait()))


def _root(out: Tensor, gathered: list[Tensor]) -> Tensor:
    """Returns a stand-in for `out` that holds no memory. Its backward pass reaches every gather, used here or not."""
    return _Root.apply(out, *gathered)  # pyright: ignore[reportReturnType]


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *gathered: Tensor) -> Tensor:
        ctx.save_for_backward(*gathered)
        return out.new_empty(()).expand(out.shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads[0], *map(torch.zeros_like, ctx.saved_tensors)
