"""Runs a token-wise function on a few tokens at a time, in both directions, without keeping its activations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..parallel_state.torch_private import tree_flatten, tree_map_only

Region = Callable[..., list[Tensor]]  # (token tensors, weights, gradient_only) -> token tensors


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

    def forward(self, region: Region, tokens: Sequence[Tensor], weights: Any) -> list[Tensor]:
        if len(self.spans) == 1:
            return region(list(tokens), weights)
        results: list[Tensor] = []
        for span in self.spans:
            parts = region([self.read(x, span) for x in tokens], weights)
            rows = span.stop - span.start
            results = results or [part.new_empty(len(part) // rows * self._rows, *part.shape[1:]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                self._store(Tensor.copy_, result, span, part)
        return results

    def backward(
        self,
        region: Region,
        tokens: Sequence[Tensor],
        weights: Any,
        grads: Sequence[Tensor],
        *,
        token_grads: Sequence[Tensor],
        weight_grads: Any,
        store: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """Recompute each tile, add to `weight_grads`, and `store` the gradients of the leading `tokens`.

        A tile is read before it is written, so `token_grads` may be the very tensors in `tokens` or `grads`.
        """
        weights = tree_map_only(Tensor, lambda weight: weight.detach().requires_grad_(), weights)
        for span in self.spans:
            inputs = [self.read(x, span).detach().requires_grad_(i < len(token_grads)) for i, x in enumerate(tokens)]
            with torch.enable_grad():
                outputs = region(inputs, weights, True)
            sources = [*tensors_in(weights), *inputs[: len(token_grads)]]
            results = iter(torch.autograd.grad(outputs, sources, [self.read(grad, span) for grad in grads]))
            for total in tensors_in(weight_grads):
                total += next(results)
            for target in token_grads:
                self._store(store, target, span, next(results))
            del outputs, results  # before the next tile allocates its own

    def _view(self, tensor: Tensor, span: slice) -> Tensor:
        return tensor.unflatten(0, (len(tensor) // self._rows, self._rows))[:, span]

    def _store(self, store: Callable[[Tensor, Tensor], Tensor], tensor: Tensor, span: slice, part: Tensor) -> None:
        view = self._view(tensor, span)
        store(view, part.unflatten(0, view.shape[:2]))


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if leaf is not None]
