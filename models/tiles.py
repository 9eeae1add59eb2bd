"""Runs a token-wise function on a few tokens at a time, in both directions, without keeping its activations."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..parallel_state.torch_private import tree_flatten, tree_map_only
from .ops.main_grad import add_gradient, has_main_grad

# It maps token tensors and weights to token tensors. Given a `Backward` too, it returns that of its results instead.
Region = Callable[..., list[Tensor]]


class Backward(NamedTuple):
    """The backward pass of one call of a region. Compiled with the call, it lets the compiler drop and fuse more."""

    sources: list[Tensor]
    grads: list[Tensor]
    onto: Tensor | None  # It takes the last source's gradient, which is then not returned.
    adds: bool

    def of(self, outputs: list[Tensor]) -> list[Tensor]:
        found = list(torch.autograd.grad(outputs, self.sources, self.grads, allow_unused=True))
        if self.onto is not None:
            (self.onto.add_ if self.adds else self.onto.copy_)(found.pop())
        return found


class Tiles:
    """Cuts this rank's `rows` of the residual stream into tiles.

    Tensors that are gathered over tp have `tp` times as many rows, and a tile takes the same rows of each rank's part.
    """

    def __init__(self, rows: int, tile_tokens: int, tp_size: int) -> None:
        count = -(-rows // max(1, tile_tokens // tp_size)) if tile_tokens else 1
        size = -(-rows // count)
        self._rows = rows
        self.spans = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]

    def read(self, tensor: Tensor, span: slice) -> Tensor:
        return self._view(tensor, span).flatten(0, 1)

    def write(self, tensor: Tensor, span: slice, part: Tensor) -> None:
        view = self._view(tensor, span)
        view.copy_(part.unflatten(0, view.shape[:2]))

    def add(self, total: Tensor | None, span: slice, part: Tensor) -> Tensor:
        """Returns the sum, which starts as None."""
        if total is None:
            return part if len(self.spans) == 1 else self.add(self._room_for(part, span).zero_(), span, part)
        view = self._view(total, span)
        view += part.unflatten(0, view.shape[:2])
        return total

    def forward(self, region: Region, tokens: Sequence[Tensor], weights: Any) -> list[Tensor]:
        if len(self.spans) == 1:
            return region(list(tokens), weights)
        results: list[Tensor] = []
        for span in self.spans:
            parts = region([self.read(x, span) for x in tokens], weights)
            results = results or [self._room_for(part, span) for part in parts]
            for result, part in zip(results, parts, strict=True):
                self.write(result, span, part)
        return results

    def backward(
        self,
        region: Region,
        tokens: Sequence[Tensor],
        leading: int,
        weights: Any,
        grads: Sequence[Tensor],
        totals: Any,
        onto: Tensor | None = None,
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        """Recomputes each tile, adds its weights' gradients to `totals`, and yields those of the `leading` tokens.

        `totals` has None for a frozen weight, and the weight itself for one that has a `MainGrad`. With `onto`, the
        gradient of the first of `tokens`, which is the stream, is added there instead. If `onto` is the first of
        `grads`, it is used up, and so overwritten. The caller may overwrite a yielded tile of `tokens` and `grads`.
        """
        weights, adds = detached(weights), onto is not grads[0]
        for weight, total in zip(tree_flatten(weights)[0], tree_flatten(totals)[0], strict=True):
            if isinstance(total, Tensor):
                weight.requires_grad_()
        learning, sums = trained(weights), tensors_in(totals)
        for span in self.spans:
            inputs = [self.read(x, span).detach().requires_grad_(i < leading) for i, x in enumerate(tokens)]
            wanted = inputs[:leading] if onto is None else [*inputs[1:leading], inputs[0]]
            own = [self.read(grad, span) for grad in grads]
            target = None if onto is None else onto[span] if adds else own[0]
            with torch.enable_grad():
                results = list(region(inputs, weights, Backward([*learning, *wanted], own, target, adds)))
            del own
            for total in sums:
                if results[0] is not None:  # A region uses only some weights, and a matmul may have done this.
                    (add_gradient if has_main_grad(total) else Tensor.add_)(total, results[0])
                del results[0]
            yield span, results

    def add_backward(
        self, region: Region, x: Tensor, weights: Any, grads: Sequence[Tensor], totals: Any, onto: Tensor
    ) -> None:
        """Does all of that for a region whose only token tensor is the stream."""
        for _ in self.backward(region, [x], 1, weights, grads, totals, onto):
            pass

    def _room_for(self, part: Tensor, span: slice) -> Tensor:
        return part.new_empty(len(part) // (span.stop - span.start) * self._rows, *part.shape[1:])

    def _view(self, tensor: Tensor, span: slice) -> Tensor:
        return tensor.unflatten(0, (len(tensor) // self._rows, self._rows))[:, span]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]


def trained(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.requires_grad]


def detached(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, tree)
