"""Sorts copies of tokens by where they go, and sums the results back by token."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Permutation:
    """The host knows how many copies there are, so nothing here waits for the device."""

    def __init__(self, destinations: Tensor, copies: int) -> None:
        """`destinations` is [tokens, slots]. Its `copies` lowest entries each get one, and the others are unused."""
        self._shape, device = destinations.shape, destinations.device
        self._slots = destinations.flatten().argsort(stable=True)[:copies]
        self._tokens = self._slots // self._shape[1]
        in_order, self._by_token = self._slots.sort()
        self._starts = torch.searchsorted(in_order, torch.arange(self._shape[0], device=device) * self._shape[1])

    def spread(self, x: Tensor) -> Tensor:
        """Maps [tokens, width] to [copies, width]."""
        if x.is_cpu and len(self._tokens):  # In fp32, a CPU's gather can take several times as long.
            return F.embedding_bag(self._tokens[:, None], x.detach(), mode="sum")
        return x.index_select(0, self._tokens)

    def sum(self, copies: Tensor) -> Tensor:
        """It is the adjoint of `spread`. Unlike `index_add`, it sums in fp32 and always in the same order."""
        if not len(copies):
            return copies.new_zeros(self._shape[0], copies.shape[1])
        return F.embedding_bag(self._by_token, copies, self._starts, mode="sum")

    def spread_slots(self, x: Tensor) -> Tensor:
        """Maps [tokens, slots] to [copies]."""
        return x.flatten().index_select(0, self._slots)

    def to_slots(self, values: Tensor) -> Tensor:
        """It is the adjoint of `spread_slots`."""
        return values.new_zeros(self._shape.numel()).index_copy_(0, self._slots, values).view(self._shape)
