"""From the projections to a kernel's inputs: the causal convolution, the norms of Q and K, and the two gates.

It keeps only what it was given, and works in tiles, so its fp32 intermediates stay small at any length.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memory import convolution_tile
from ..ops.compiling import on_any_rows
from .kernels import DeltaInputs

EPS = 1e-6  # It is added to the squared length of each query and key.


class Convolving(NamedTuple):
    """How the convolution is run."""

    compile: bool
    tile_values: int  # A tile has about this many.


def kernel_inputs(
    qkv: Tensor, ba: Tensor, before: Tensor, positions: Tensor, weights: list[Tensor], key_dim: int, how: Convolving
) -> DeltaInputs:
    """`before` has the rows of `qkv` that precede these tokens, one fewer than the convolution has taps."""
    taps, a_log, dt_bias = weights
    b, a = ba.to(taps.dtype).chunk(2, dim=2)
    g, beta = -a_log.exp() * F.softplus(a + dt_bias), b.sigmoid()
    q, k, v = _Convolved.apply(qkv, before, taps, positions, key_dim, how)  # pyright: ignore[reportGeneralTypeIssues]
    return DeltaInputs(q, k, v.view(len(v), g.shape[1:].numel(), -1), g.flatten(1), beta.flatten(1))


class _Convolved(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, before: Tensor, taps: Tensor, positions: Tensor, key_dim: int, how: Convolving
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, before, taps, positions)
        ctx.settings = {"compile": how.compile, "key_dim": key_dim, "taps": taps.detach().movedim(2, 0).contiguous()}
        ctx.tile_tokens = convolution_tile(x.shape[1:].numel(), how.tile_values)
        results = [x.new_empty(*x.shape[:2], width) for width in (key_dim, key_dim, x.shape[2] - 2 * key_dim)]
        for rows, earlier in _tiles(x, before, ctx.tile_tokens):
            tensors = x[rows], positions[rows], *(each[rows] for each in results)
            on_any_rows(_forward, *tensors, before=earlier, **ctx.settings)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, before, taps, positions = ctx.saved_tensors
        grad_x, grad_before = x.new_empty(x.shape), torch.zeros_like(before, dtype=taps.dtype)
        grad_taps = torch.zeros_like(ctx.settings["taps"])
        for rows, earlier in reversed(_tiles(x, before, ctx.tile_tokens)):
            tensors = x[rows], positions[rows], grad_x[rows], *(each[rows].contiguous() for each in grads)
            grad_before, term = on_any_rows(
                _backward,
                *tensors,
                usual_rows=ctx.tile_tokens,
                before=earlier,
                later=grad_before,
                **ctx.settings,
            )
            grad_taps += term
        return grad_x, grad_before.to(before.dtype), grad_taps.movedim(0, 2), None, None, None


def _tiles(x: Tensor, before: Tensor, size: int) -> list[tuple[slice, Tensor]]:
    """Returns each tile's rows, and the values that precede them."""
    x = x.detach()
    earlier = [before.detach(), *(x[start - len(before) : start] for start in range(size, len(x), size))]
    return [(slice(i * size, (i + 1) * size), each) for i, each in enumerate(earlier)]


def _seen(x: Tensor, positions: Tensor, before: Tensor) -> list[Tensor]:
    """Returns what each tap sees, the furthest first. None sees past the start of a document."""
    both, halo = torch.cat([before, x]), len(before)
    return [*(both[tap : tap + len(x)] * (positions >= halo - tap)[:, None, None] for tap in range(halo)), x]


def _convolve(seen: list[Tensor], taps: Tensor) -> Tensor:
    total = seen[0] * taps[0]
    for values, tap in zip(seen[1:], taps[1:], strict=True):
        total.addcmul_(values, tap)
    return total


def _inverse_length(x: Tensor) -> Tensor:
    return (x.square().sum(2, keepdim=True) + EPS).rsqrt()


def _forward(
    x: Tensor, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, before: Tensor, taps: Tensor, key_dim: int
) -> None:
    queries, keys, values = F.silu(_convolve(_seen(x, positions, before), taps)).tensor_split([key_dim, 2 * key_dim], 2)
    q.copy_(queries * (_inverse_length(queries) * key_dim**-0.5))
    k.copy_(keys * _inverse_length(keys))
    v.copy_(values)


def _backward(
    x: Tensor,
    positions: Tensor,
    grad_x: Tensor,
    *grads: Tensor,
    before: Tensor,
    later: Tensor,
    taps: Tensor,
    key_dim: int,
) -> tuple[Tensor, Tensor]:
    """Fills `grad_x`, and returns the gradients of `before` and `taps`. `later` is that of the next tile's `before`."""
    seen, halo = _seen(x, positions, before), len(before)
    convolved = _convolve(seen, taps)
    activated = F.silu(convolved[..., : 2 * key_dim]).chunk(2, dim=2)
    parts = []
    for own, grad, scale in zip(activated, grads, (key_dim**-0.5, 1), strict=False):
        inverse = _inverse_length(own)
        along = (own * grad).sum(2, keepdim=True) * inverse.square()
        parts.append(torch.addcmul(grad, own, along, value=-1).mul_(inverse * scale))
    grad = torch.ops.aten.silu_backward(torch.cat([*parts, grads[2]], dim=2), convolved)
    both = torch.cat([torch.zeros_like(later), grad * taps[-1]])
    both[len(x) :] += later
    for tap in range(halo):
        both[tap : tap + len(x)].addcmul_(grad * (positions >= halo - tap)[:, None, None], taps[tap])
    grad_x.copy_(both[halo:])
    return both[:halo].clone(), torch.stack([(values * grad).sum(0) for values in seen])
