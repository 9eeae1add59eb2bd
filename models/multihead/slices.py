"""The Ulysses all-to-all under autograd, for slices of a sequence that differ in length."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...parallel_state.collectives import Pending, differentiable
from ..attention.ulysses import AllToAll


class Slices:
    """A sequence of which rank r holds `lengths[r]` tokens. Tensors are [tokens, heads, batch, features].

    The all-to-all takes equal slices, so they travel padded to the longest.
    """

    def __init__(self, lengths: Sequence[int], rank: int) -> None:
        self._lengths, self._own, self._longest = lengths, lengths[rank], max(1, *lengths)
        self.total = sum(lengths)

    def to_heads(self, x: Tensor, all_to_all: AllToAll) -> Tensor:
        if len(self._lengths) == 1:
            return x
        y = _exchanged(self._padded(x), all_to_all.to_heads, all_to_all.to_tokens)
        if len(y) == self.total:
            return y
        return torch.cat([part[:length] for part, length in zip(y.split(self._longest), self._lengths, strict=True)])

    def to_tokens(self, x: Tensor, all_to_all: AllToAll) -> Tensor:
        if len(self._lengths) == 1:
            return x
        if len(x) < self._longest * len(self._lengths):
            x = torch.cat([self._padded(part) for part in x.split(list(self._lengths))])
        return _exchanged(x, all_to_all.to_tokens, all_to_all.to_heads)[: self._own]

    def _padded(self, x: Tensor) -> Tensor:
        return x if len(x) == self._longest else torch.cat([x, x.new_zeros(self._longest - len(x), *x.shape[1:])])


def _exchanged(x: Tensor, there: Callable[..., Pending], back: Callable[..., Pending]) -> Tensor:
    moved = differentiable(x.flatten(2), lambda y: there([y], []).wait()[0], lambda y: back([y], []).wait()[0])
    return moved.unflatten(2, x.shape[2:])
