"""A layer as a rank runs it: the mixer, and then the token-wise rest, which is one compiled region."""

from typing import Any

import torch
from torch import Tensor, nn

from ..parallel_state.errors import Refusal
from .adapters import Adapters
from .batch import NO_TARGET, MicroBatch
from .execution import Context, Execution
from .mixers.mixing import Mixing
from .mixers.softmax import SoftmaxAttention
from .mixers.softmax_mixing import SoftmaxMixing
from .ops.linears import Ops
from .parameters import LayerWeights
from .recompute import Recomputation
from .segment import Segment
from .spec import Layer, ModelSpec, Weights
from .tiles import Tiles


def after_mixing(tokens: list[Tensor], weights: Weights, layer: Layer, ops: Ops, last_ops: Ops) -> list[Tensor]:
    """Takes the stream and the mixed heads to the layer's output, and any losses of its own."""
    (x, heads), mixer, ffn = tokens, layer.mixer, layer.ffn

    def norm(y: Tensor, name: str | None) -> Tensor:
        return layer.normed(y, name, weights, ops)

    x = x + norm(mixer.output(heads, weights[mixer.name], ops), layer.mixer_norms.after)
    result = ffn.forward(norm(x, layer.ffn_norms.before), weights[ffn.name], last_ops)
    y, *losses = [result] if isinstance(result, Tensor) else result
    return [x + norm(y, layer.ffn_norms.after), *(loss.float() for loss in losses)]


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, index: int, adapters: Adapters | None, execution: Execution) -> None:
        super().__init__()
        layer, memory = spec.layers[index], execution.memory
        self.weights = LayerWeights(layer, spec.hidden_size, adapters, execution.groups, execution.dtype)
        self._losses, self._tile_tokens, self._tp = layer.ffn.losses, memory.tile_tokens, execution.groups.tp
        self.recomputes, self._keeps_mixed = index < memory.recompute_layers, index < memory.keep_attention_layers
        head_groups = memory.head_groups if self.recomputes else execution.sp_overlap
        mixing = SoftmaxMixing if isinstance(layer.mixer, SoftmaxAttention) else Mixing
        self._mixing = mixing(layer, self.weights, execution, head_groups)
        self._after_mixing = execution.region(after_mixing, layer, "row" if layer.ends_in_matmul else None)

    def forward(self, x: Tensor, context: Context, segment: Segment) -> Tensor:
        weights = self.weights.local()
        if self.recomputes:
            tiles = Tiles(len(x), self._tile_tokens, self._tp.size)
            recomputed = Recomputation(self._mixing, self._after_mixing, context, segment, tiles, self._keeps_mixed)
            x, *losses = recomputed(x, weights)
        else:
            x, *losses = self._after_mixing([x, *self._mixing(x, weights, context)], weights)
        for name, by_token in zip(self._losses, losses, strict=True):
            x = self._with_loss(x, name, by_token, context.batch)
        return x

    def _with_loss(self, x: Tensor, name: str, by_token: Tensor, batch: MicroBatch) -> Any:
        if len(by_token) != len(x):
            raise Refusal(f"the loss {name} has all of a tp group's tokens. Pass it through `ops.own_tokens`.")
        counted = batch.targets.chunk(self._tp.size)[self._tp.rank] != NO_TARGET
        batch.add_loss(f"loss/{name}", torch.where(counted, by_token.detach(), 0).sum(dtype=torch.float64))
        return _AlsoMinimise.apply(x, by_token, counted * batch.loss_weight)


class _AlsoMinimise(torch.autograd.Function):
    """Gives a loss its gradient when the stream gets one, so that the loss need not travel through a pipeline."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        return grads[0], ctx.weight, None
