"""The gated delta rule in plain PyTorch, a chunk of tokens at a time, with its backward pass written out.

Within a chunk the rule is a triangular system, so only the state passes from one chunk to the next. Chunks are taken in
spans. Only each span's first state is kept, and the backward pass works the rest out again from it.
"""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...memory import DELTA_CHUNK, delta_span
from ..documents import Documents
from .interface import DeltaInputs, DeltaKernel

FORGOTTEN = -40  # A smaller logarithm of a decay counts as zero. Products with it would be denormal, and slow.


class Chunked(DeltaKernel):
    key, name = "torch", "plain PyTorch in chunks"

    def documents(self, inputs: DeltaInputs, documents: Documents) -> Tensor:
        """A document's first token forgets everything, so chunks need not follow the documents."""
        g = inputs.g.masked_fill(documents.positions[:, None] == 0, -torch.inf)
        state = g.new_zeros(g.shape[1], inputs.k.shape[2], inputs.v.shape[2])
        return self.segment(inputs._replace(g=g), state)[0]

    def segment(self, inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        out, last, _ = _gated_delta(*inputs, state, delta_span(len(state), state.device.type))
        return out, last


class _Span:
    """Its tensors are [chunks, value heads, tokens of a chunk, ...], in the state's dtype."""

    def __init__(self, inputs: DeltaInputs, rows: slice, state: Tensor) -> None:
        q, k, v, g, beta = (_in_chunks(x[rows], state.dtype) for x in inputs)
        self._copies = v.shape[1] // k.shape[1]
        self.q, self.k, self.beta = self._by_value_head(q), self._by_value_head(k), beta[..., None]
        self._q, self._k = q, k
        # Each pair's decay is summed by itself. A difference of running sums would lose the small ones to rounding.
        logs = g[..., None].expand(*g.shape, DELTA_CHUNK).tril(-1).cumsum(-2)
        self.decay, self.since_start = _exp(logs).tril_(), _exp(g.cumsum(-1))[..., None]
        self.until_end, self.whole = self.decay[..., -1, :, None], self.since_start[..., -1:, :]
        self.overlaps = self._by_value_head((k @ k.mT).tril_(-1))
        # Decay only rescales the system's rows and columns, so it can be applied to the inverse.
        identity = torch.eye(DELTA_CHUNK, dtype=k.dtype, device=k.device)
        inverse = torch.linalg.solve_triangular(self.beta * self.overlaps, identity, upper=False, unitriangular=True)
        self.inverse = self.decay * inverse
        self.reading, self.writing = self.k * self.since_start, self.k * self.until_end

        self.states = state.new_empty(len(v) + 1, *state.shape)
        self.states[0], self.errors, self.updates = state, v, torch.empty_like(v)
        solving = self.inverse * self.beta.mT
        by_chunk = self.states, self.states[1:], v, self.updates, self.reading, self.writing.mT, solving, self.whole
        for before, after, error, update, reading, writing, solve, decay in zip(*by_chunk, strict=False):
            torch.bmm(solve, error.baddbmm_(reading, before, alpha=-1), out=update)
            torch.mul(before, decay, out=after).baddbmm_(writing, update)

    @cached_property
    def scores(self) -> Tensor:
        return self._by_value_head(self._q @ self._k.mT) * self.decay

    def output(self) -> Tensor:
        return _add_product((self.q @ self.states[:-1]).mul_(self.since_start), self.scores, self.updates)

    def backward(self, grad: Tensor, grad_last: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns the gradients of the five inputs, and that of the first state."""
        asking, grad_states = self.q * self.since_start, torch.empty_like(self.states)
        grad_states[-1] = grad_last
        torch.matmul(asking.mT, grad, out=grad_states[:-1])
        grad_updates, solved, weighted = self.scores.mT @ grad, torch.empty_like(grad), (self.reading * self.beta).mT
        by_chunk = grad_states, grad_states[1:], grad_updates, solved, weighted, self.writing, self.inverse.mT
        for before, after, update, own, reading, writing, solve, decay in reversed(
            list(zip(*by_chunk, self.whole, strict=False))
        ):
            torch.bmm(solve, update.baddbmm_(writing, after), out=own)
            before.addcmul_(after, decay).baddbmm_(reading, own, alpha=-1)

        states, grad_v = self.states[:-1], solved * self.beta
        grad_asking, grad_reading = grad @ states.mT, (grad_v @ states.mT).neg_()
        grad_writing, grad_scores = self.updates @ grad_states[1:].mT, grad @ self.updates.mT
        grad_overlaps = (solved @ self.updates.mT).mul_(self.decay).tril_(-1)
        grad_beta = _dot(solved, self.errors) - _dot(grad_overlaps, self.overlaps)
        grad_overlaps *= -self.beta

        grad_logs = (grad_scores * self.scores).addcmul_(grad_overlaps, self.overlaps)
        grad_logs[..., -1, :] += _dot(grad_writing, self.writing)
        grad_running = _dot(grad_asking, asking) + _dot(grad_reading, self.reading)
        grad_running[..., -1] += _dot(states.flatten(2), grad_states[1:].flatten(2)) * self.whole[..., 0, 0]
        # A token's g is in the decay of each pair that starts before it and does not end before it.
        grad_g = F.pad(grad_logs.cumsum_(-1).tril_(-1).sum(-2)[..., :-1], (1, 0))
        grad_g += grad_running.flip(-1).cumsum(-1).flip(-1)

        grad_scores, grad_overlaps = self._by_key_head(grad_scores.mul_(self.decay)), self._by_key_head(grad_overlaps)
        grad_q = _add_product(self._by_key_head(grad_asking.mul_(self.since_start)), grad_scores, self._k)
        grad_k = self._by_key_head(grad_reading.mul_(self.since_start).addcmul_(grad_writing, self.until_end))
        _add_product(_add_product(grad_k, grad_scores.mT, self._q), grad_overlaps + grad_overlaps.mT, self._k)
        return [grad_q, grad_k, grad_v, grad_g, grad_beta], grad_states[0]

    def _by_value_head(self, x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, self._copies, -1, -1).flatten(1, 2)

    def _by_key_head(self, x: Tensor) -> Tensor:
        return x if self._copies == 1 else x.unflatten(1, (-1, self._copies)).sum(2)


def _exp(logs: Tensor) -> Tensor:
    return logs.clamp(min=FORGOTTEN).exp_().masked_fill_(logs < FORGOTTEN, 0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    total.view(-1, *total.shape[2:]).baddbmm_(a.flatten(0, 1), b.flatten(0, 1))
    return total


def _in_chunks(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a copy. The tokens that fill the last chunk are zeros, and so leave the state as it is."""
    if missing := -len(x) % DELTA_CHUNK:
        x = torch.cat([x, x.new_zeros(missing, *x.shape[1:])])
    x = x.unflatten(0, (-1, DELTA_CHUNK)).transpose(1, 2)
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _write(target: Tensor, chunks: Tensor) -> None:
    target.copy_(rearrange(chunks, "chunk head token ... -> (chunk token) head ...")[: len(target)])


def _spans(tokens: int, span: int) -> list[slice]:
    return [slice(start, start + span) for start in range(0, tokens, span)]


@torch.library.custom_op("ithaca::gated_delta", mutates_args=())
def _gated_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, span: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the last state and each span's first. As one operator, it takes fake tensors no time."""
    out, last, firsts = _room_for_results(q, k, v, g, beta, state, span)
    for rows, first in zip(_spans(len(v), span), firsts, strict=True):
        own = _Span(DeltaInputs(q, k, v, g, beta), rows, first.copy_(state))
        _write(out[rows], own.output())
        state = last.copy_(own.states[-1])
        del own
    return out, last, firsts


@torch.library.custom_op("ithaca::gated_delta_backward", mutates_args=())
def _gated_delta_backward(
    grad: Tensor, grad_last: Tensor, inputs: list[Tensor], firsts: Tensor, span: int
) -> list[Tensor]:
    *grads, grad_first = _room_for_gradients(grad, grad_last, inputs)
    for rows, first in reversed(list(zip(_spans(len(grad), span), firsts, strict=True))):
        parts, grad_last = _Span(DeltaInputs(*inputs), rows, first).backward(
            _in_chunks(grad[rows], first.dtype), grad_last
        )
        for total in grads:
            _write(total[rows], parts.pop(0))
        grad_last = grad_first.copy_(grad_last)
    return [*grads, grad_first]


def _room_for_results(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, span: int
) -> tuple[Tensor, Tensor, Tensor]:
    return v.new_empty(v.shape), state.new_empty(state.shape), state.new_empty(-(-len(v) // span), *state.shape)


def _room_for_gradients(grad: Tensor, grad_last: Tensor, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*inputs, grad_last)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, _, ctx.span = inputs
    ctx.save_for_backward(*tensors, output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, grad_last: Tensor | None, _: None) -> tuple[Any, ...]:
    *inputs, firsts = ctx.saved_tensors
    grad_last = torch.zeros_like(firsts[0]) if grad_last is None else grad_last
    return *_gated_delta_backward(grad, grad_last, inputs, firsts, ctx.span), None


_gated_delta.register_autograd(_gradients, setup_context=_save)
_gated_delta.register_fake(_room_for_results)
_gated_delta_backward.register_fake(_room_for_gradients)
