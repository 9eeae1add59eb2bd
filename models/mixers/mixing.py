"""What a block needs of the way in which ranks run its mixer, from the residual stream to the mixed heads."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..execution import Context
from ..ops.linears import Ops
from ..spec import Layer, Weights
from ..tiles import Tiles

TileGradients = Iterator[tuple[slice, list[Tensor]]]


class Call(NamedTuple):
    """What a recomputed layer has at hand in either direction. Its weights are detached."""

    x: Tensor
    weights: Weights
    context: Context
    tiles: Tiles


class Mixing(ABC):
    group_count = 1  # It takes the heads in this many groups.

    @abstractmethod
    def __call__(self, x: Tensor, weights: Weights, context: Context) -> list[Tensor]:
        """Returns the mixed heads for this rank's tokens, as a list of one. Autograd keeps what it needs."""

    @abstractmethod
    def forward(self, call: Call) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the same without autograd, and whatever else `backward` wants kept with it."""

    def take_gradients(self, mixed: list[Tensor], kept: list[Tensor], grads: TileGradients, tiles: Tiles) -> None:
        """Overwrites `mixed` with its gradient, a tile at a time. It may add to `kept`."""
        for span, parts in grads:
            tiles.write(mixed[0], span, parts.pop())

    @abstractmethod
    def backward(self, call: Call, grads: list[Tensor], kept: list[Tensor], grad_x: Tensor, totals: Weights) -> None:
        """Adds to `grad_x`, and to `totals`, which are the weights' gradients. It empties `grads` and `kept`."""


def compressed(tokens: list[Tensor], weights: Weights, layer: Layer, ops: Ops, last_ops: Ops) -> list[Tensor]:
    """Does what all heads share: the stream's norm, and the mixer's `compress_input`."""
    normed = layer.normed(tokens[0], layer.mixer_norms.before, weights, ops)
    return [layer.mixer.compress_input(normed, weights[layer.mixer.name], ops)]


def project(
    tokens: list[Tensor], weights: Weights, layer: Layer, ops: Ops, last_ops: Ops, is_compressed: bool = False
) -> list[Tensor]:
    [x] = tokens[:1] if is_compressed else compressed(tokens, weights, layer, ops, last_ops)
    return layer.mixer.project(x, weights[layer.mixer.name], last_ops)
