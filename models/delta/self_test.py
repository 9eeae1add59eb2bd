"""Tests a kernel for the gated delta rule against the rule itself, token by token in float64."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from ..self_test import TOLERANCE, Comparison, normal_numbers, verdict
from .documents import Documents
from .kernels import DeltaInputs, DeltaKernel, DeltaNeeds

STARTS, TOKENS = (0, 1, 38), 170  # The last document has three chunks, and starts inside one of the stream's.


def self_test_linear_attention(kernel: DeltaKernel, needs: Sequence[DeltaNeeds]) -> str | None:
    cases = []
    for each in needs:
        cases.append(_case(kernel, each, "packed documents", each.value_dim, STARTS))
        if each.in_pieces:
            cases.append(_case(kernel, each, "a document's first piece", each.value_dim, ()))
            cases.append(_case(kernel, each, "a later piece", each.value_dim + each.key_dim, ()))
    return verdict(kernel.name, chain(*cases), TOLERANCE[needs[0].dtype])


def _case(kernel: DeltaKernel, needs: DeltaNeeds, case: str, width: int, starts: Sequence[int]) -> Iterator[Comparison]:
    """Without `starts` the tokens are a piece of one document. The reference follows the first and last key heads."""
    normal, heads = normal_numbers(needs.device, torch.float32), needs.key_heads * needs.values_per_key
    # Keys that overlap, and heads that remember for between a few tokens and all of them, let each term show.
    q, k = F.normalize(normal(2, TOKENS, needs.key_heads, needs.key_dim) + 0.5, dim=3)
    v, grad = normal(2, TOKENS, heads, width).to(needs.dtype)
    rates = torch.logspace(-2.5, -0.5, heads, device=needs.device)
    state, grad_last = normal(2, heads, needs.key_dim, width)
    g, beta = -rates * F.softplus(normal(TOKENS, heads)), normal(TOKENS, heads).sigmoid()
    leaves = [x.requires_grad_() for x in ((q * needs.key_dim**-0.5).to(needs.dtype), k.to(needs.dtype), v, g, beta)]

    # Tokens of zeros change no state. They come first, so that a kernel does not tune itself on so short a case.
    idle = kernel.tuning_tokens
    inputs = DeltaInputs(*(torch.cat([x.new_zeros(idle, *x.shape[1:]), x]) for x in leaves))
    if starts:
        bounds = sorted({0, *(idle + each for each in (*starts, TOKENS))})
        results, grads = [kernel.documents(inputs, Documents(bounds, needs.device))[idle:]], [grad]
    else:
        leaves.append(state.requires_grad_())
        out, last = kernel.segment(inputs, state)
        results, grads = [out[idle:], last], [grad, grad_last * needs.key_dim**-0.5]
    found = [*results, *torch.autograd.grad(results, leaves, grads)]

    def followed(x: Tensor) -> Tensor:
        axis = int(len(x) == TOKENS)  # A state has its heads first.
        by_key_head = x.detach().unflatten(axis, (needs.key_heads, -1))
        return torch.cat([by_key_head.select(axis, 0), by_key_head.select(axis, -1)], dim=axis).double()

    plain = [followed(x).requires_grad_() for x in leaves]
    expected = _recurrence(DeltaInputs(*plain[:5]), plain[5] if not starts else None, starts)[: len(results)]
    expected += torch.autograd.grad(expected, plain, [followed(x) for x in grads])
    names = ["the output", "the last state"][: len(results)]
    names += [f"the gradient of {x}" for x in ("Q", "K", "V", "the decay", "beta", "the first state")]
    for name, ours, theirs in zip(names, found, expected, strict=False):
        yield f"{name} for {case}", followed(ours), theirs


def _recurrence(inputs: DeltaInputs, state: Tensor | None, starts: Sequence[int]) -> list[Tensor]:
    """Returns the output and the last state."""
    q, k = (x.repeat_interleave(inputs.v.shape[1] // x.shape[1], dim=1)[:, :, None] for x in inputs[:2])
    decays, betas, outputs = inputs.g.exp()[..., None, None], inputs.beta[..., None, None], []
    for token, (query, key, value, decay, beta) in enumerate(zip(q, k, inputs.v, decays, betas, strict=True)):
        if state is None or token in starts:
            state = value.new_zeros(len(value), key.shape[2], value.shape[1])
        state = decay * state
        state = torch.baddbmm(state, key.mT, beta * (value[:, None] - key @ state))
        outputs.append(query @ state)
    assert state is not None
    return [torch.stack(outputs).squeeze(2), state]
