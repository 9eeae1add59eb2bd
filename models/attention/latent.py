"""Latent attention for a group of heads. Only the latent travels, and it is expanded for one kernel call at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.manager import Group
from ..ops.main_grad import add_product
from .heads import Heads
from .kernels import Gradients, Kernel
from .masks import Mask
from .placement import Route
from .ring import RingAttention
from .softmax import Attention


class ExpandingAttention(Attention):
    """Its inputs are Q, the rotary key and the latent. Its weight is [heads, unrotated key + value, latent]."""

    def __init__(self, heads: Heads, kernel: Kernel, sp: Group, ring: Group, ring_mode: str, value_size: int) -> None:
        super().__init__(heads, kernel, sp, ring, ring_mode)
        self._value_size = value_size

    def _on(self, route: Route, weights: list[Tensor], totals: list[Tensor]) -> RingAttention:
        kernel = _Expanding(self._kernel, weights[0], totals, self._value_size)
        return RingAttention(self._own_heads(route), kernel, self._ring_of(route), self._ring_mode, self._value_size)


class _Expanding(Kernel):
    """It takes the rotary key as `k` and the latent as `v`. The backward pass adds to the weight's `totals`."""

    def __init__(self, kernel: Kernel, weight: Tensor, totals: list[Tensor], value_size: int) -> None:
        self._kernel, self._matrix, self._totals = kernel, weight.flatten(0, 1), totals
        self._unrotated, self._value_size = weight.shape[1] - value_size, value_size

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        out, lse = self._kernel.forward(q, *self._expanded(q, k, v), mask)
        return out[..., : self._value_size].contiguous(), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        keys, values = self._expanded(q, k, v)
        grad, out = _padded(grad, values.shape[2]), _padded(out, values.shape[2])
        dq, grad_keys, grad_values = self._kernel.backward(grad, q, keys, values, out, lse, mask)
        del keys, values, grad, out
        rotary = k.shape[2]
        parts = grad_keys[..., rotary : rotary + self._unrotated], grad_values[..., : self._value_size]
        grad_expanded = torch.cat(parts, dim=2).flatten(1)
        add_product(self._totals[0].view(self._matrix.shape), False, grad_expanded.T, v[:, 0])
        return dq, grad_keys[..., :rotary].sum(1, keepdim=True), (grad_expanded @ self._matrix)[:, None]

    def _expanded(self, q: Tensor, rotary: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Values get zeros up to the keys' width, unless the kernel takes narrower ones."""
        _, heads, size = q.shape
        expanded = (latent[:, 0] @ self._matrix.T).unflatten(1, (heads, -1))
        unrotated, values = expanded.split([self._unrotated, self._value_size], dim=2)
        keys = _padded(torch.cat([rotary.expand(-1, heads, -1), unrotated], dim=2), size)
        if not self._kernel.takes_narrow_values(q.device, size, self._value_size):
            return keys, _padded(values, size)
        return keys, values.contiguous() if self._unrotated % 8 else values  # A head must start at 16 whole bytes.


def _padded(x: Tensor, size: int) -> Tensor:
    return x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2]))
