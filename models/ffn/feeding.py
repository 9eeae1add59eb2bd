"""How a rank runs the rest of a layer, from the mixed heads on. It is token-wise, and so one compiled region."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...parallel_state.errors import Refusal
from ..batch import NO_TARGET, MicroBatch
from ..execution import Context, Execution
from ..mixers.mixing import Call, TileGradients
from ..ops.linears import Ops
from ..spec import Layer, Weights


class Feeding:
    def __init__(self, layer: Layer, execution: Execution) -> None:
        self._losses, self._tp = layer.ffn.losses, execution.groups.tp
        self._region = execution.region(after_mixing, layer, "row" if layer.ends_in_matmul else None)

    def __call__(self, x: Tensor, mixed: list[Tensor], weights: Weights, context: Context) -> list[Tensor]:
        """Returns the layer's output, and any losses of its own. Autograd keeps what it needs."""
        return self._region([x, *mixed], weights)

    def forward(self, call: Call, mixed: list[Tensor], save: Callable[[], None]) -> list[Tensor]:
        """Returns the same without autograd. It calls `save` once, when an offload is least in its way."""
        outputs = call.tiles.forward(self._region, [call.x, *mixed], call.weights)
        save()
        return outputs

    def backward(self, call: Call, mixed: list[Tensor], grads: list[Tensor], totals: Weights) -> TileGradients:
        """Yields the gradient of `mixed` by tile. It adds to `totals`, and turns `grads[0]` into that of the stream."""
        tokens = [call.x, *mixed]
        return call.tiles.backward(self._region, tokens, len(tokens), call.weights, grads, totals, onto=grads[0])

    def with_losses(self, outputs: list[Tensor], batch: MicroBatch) -> Tensor:
        """Returns the layer's output, such that the backward pass minimises its losses too."""
        x, *losses = outputs
        for name, by_token in zip(self._losses, losses, strict=True):
            if len(by_token) != len(x):
                raise Refusal(f"the loss {name} has all of a tp group's tokens. Pass it through `ops.own_tokens`.")
            counted = batch.targets.chunk(self._tp.size)[self._tp.rank] != NO_TARGET
            batch.add_loss(f"loss/{name}", torch.where(counted, by_token.detach(), 0).sum(dtype=torch.float64))
            x = also_minimise(x, by_token, counted * batch.loss_weight)
        return x


def after_mixing(tokens: list[Tensor], weights: Weights, layer: Layer, ops: Ops, last_ops: Ops) -> list[Tensor]:
    """Takes the stream and the mixed heads to the layer's output, and any losses of its own."""
    x, normed = before_feeding(tokens, weights, layer, ops)
    result = layer.ffn.forward(normed, weights[layer.ffn.name], last_ops)
    y, *losses = [result] if isinstance(result, Tensor) else result
    return [x + layer.normed(y, layer.ffn_norms.after, weights, ops), *(loss.float() for loss in losses)]


def before_feeding(tokens: list[Tensor], weights: Weights, layer: Layer, ops: Ops) -> tuple[Tensor, Tensor]:
    """Returns the stream with the mixer's output in it, and the input of the feed-forward part."""
    (x, heads), mixer = tokens, layer.mixer
    if mixer.is_gated:
        heads = mixer.gate_by_input(
            heads, layer.normed(x, layer.mixer_norms.before, weights, ops), weights[mixer.name], ops
        )
    x = x + layer.normed(mixer.output(heads, weights[mixer.name], ops), layer.mixer_norms.after, weights, ops)
    return x, layer.normed(x, layer.ffn_norms.before, weights, ops)


def also_minimise(x: Tensor, loss: Tensor, weight: Tensor) -> Tensor:
    """Gives `loss` the gradient `weight` when `x` gets one, so that the loss need not travel through a pipeline."""
    return _AlsoMinimise.apply(x, loss, weight)  # pyright: ignore[reportReturnType]


class _AlsoMinimise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        return grads[0], ctx.weight, None
