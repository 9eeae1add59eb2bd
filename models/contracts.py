"""Tries a sublayer or a loss term that is not Ithaca's own on a few tokens, before a run trusts it.

One that looks ahead, or into another document, agrees with itself on every layout, and only makes the loss look good.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..parallel_state.errors import Refusal
from ..parallel_state.manager import ProcessGroupManager
from .ffn.dense import GatedMlp
from .ffn.experts import Experts
from .loss_terms import LossTerm, Tokens
from .ops.linears import Ops
from .parameters import LayerWeights
from .plugins import describe_error
from .self_test import normal_numbers
from .spec import FeedForward, Layer, Mixer, ModelSpec, Weights

TOKENS, SECOND_DOCUMENT = 24, 13
WATCHED = slice(SECOND_DOCUMENT, SECOND_DOCUMENT + 5)  # The results for these tokens may depend on no others.


def check_contracts(spec: ModelSpec, terms: Iterable[LossTerm], device: torch.device, dtype: torch.dtype) -> None:
    x, other = normal_numbers(device, dtype)(2, TOKENS, spec.hidden_size)
    other[WATCHED] = x[WATCHED]
    positions = torch.arange(TOKENS, device=device) % SECOND_DOCUMENT

    def check(part: object, run: Callable[[Tensor], Tensor], rule: str) -> None:
        name = type(part).__name__
        try:
            first, second = (run(each)[WATCHED].nan_to_num() for each in (x, other))
        except Exception as error:
            raise Refusal(
                f"{name} fails on {TOKENS} tokens: {describe_error(error, type(part).__module__)}."
            ) from error
        if ((first - second).abs().max() / first.abs().max().clamp(min=1e-30)).item() > 1e-3:
            raise Refusal(f"the result of {name} for a token changes with other tokens, or by chance. {rule}")

    for layer in spec.kinds:
        mixer, ffn = layer.mixer, layer.ffn
        if isinstance(ffn, Experts):  # Ithaca computes those itself.
            layer = replace(layer, ffn=(ffn := GatedMlp(width=ffn.width)))
        if not all(type(part).__module__.startswith(f"{__package__}.") for part in (mixer, ffn)):
            weights = _random_weights(layer, spec.hidden_size, device, dtype)
            rule = "`mix` must look neither ahead nor past a token whose position is 0."
            check(mixer, partial(_mixed, mixer, weights[mixer.name], positions), rule)
            check(ffn, partial(_fed_forward, ffn, weights[ffn.name]), "`forward` must take each token by itself.")
    for term in terms:
        check(term, partial(_term, term, positions), "`by_token` must take each token by itself.")


def _random_weights(layer: Layer, hidden_size: int, device: torch.device, dtype: torch.dtype) -> Weights:
    """A weight that starts at zero would hide a fault, so all are stirred."""
    weights = LayerWeights(layer, hidden_size, None, ProcessGroupManager.alone(device), dtype)
    weights.requires_grad_(False).to_empty(device=device)
    normal = normal_numbers(device, torch.float32)
    for name, weight in weights.by_name().items():
        weight.copy_(normal(*weight.shape) * weight.shape[-1] ** -0.5 + weights.params[name].init.mean)
    return weights.to(dtype).local()


def _mixed(mixer: Mixer, weights: Weights, positions: Tensor, x: Tensor) -> Tensor:
    inputs, shape = (
        mixer.project(mixer.compress_input(x, weights, Ops()), weights, Ops()),
        (TOKENS, mixer.num_heads, mixer.head_dim),
    )
    if not (isinstance(inputs, list) and all(each.dim() == 3 for each in inputs)):
        raise TypeError("`project` must return a list of tensors of [tokens, heads, width]")
    mixed = inputs[0][..., : mixer.head_dim] if mixer.has_kernels else mixer.mix(inputs, weights, positions)
    mixed = _shaped(
        mixer.gate_by_input(_shaped(mixed, "mix", shape).to(x.dtype), x, weights, Ops()), "gate_by_input", shape
    )
    return _shaped(mixer.output(mixed, weights, Ops()), "output", x.shape)


def _fed_forward(ffn: FeedForward, weights: Weights, x: Tensor) -> Tensor:
    y, *losses = result if isinstance(result := ffn.forward(x, weights, Ops()), list) else [result]
    if len(losses) != len(ffn.losses):
        raise TypeError(f"`forward` must return its output and one tensor for each of losses={ffn.losses}")
    columns = [_shaped(loss, "forward", (TOKENS,))[:, None] for loss in losses]
    return torch.cat([_shaped(y, "forward", x.shape), *columns], dim=1)


@torch.enable_grad()
def _term(term: LossTerm, positions: Tensor, x: Tensor) -> Tensor:
    hidden = x.clone().requires_grad_()
    tokens = Tokens(hidden[:, 0].float().abs(), hidden[:, -1].float(), hidden, positions * 0, positions)
    if not (loss := _shaped(term.by_token(tokens), "by_token", (TOKENS,))).requires_grad:
        raise TypeError("the result of `by_token` has no gradient, so it would change nothing")
    return loss.detach()


def _shaped(result: Any, method: str, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"`{method}` gives {found}, where a tensor of the shape {list(shape)} is needed")
    return result
