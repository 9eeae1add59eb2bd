"""The final norm, the vocabulary-parallel head and the cross-entropy, a tile of tokens at a time.

A tile's logits become their own gradient in one reused buffer, and that gradient is carried back to the hidden states
and the weights at once. So the logits of a whole sequence never exist, and nothing is computed twice. Each row of the
buffer lacks one factor, which goes on the narrow side of those two matmuls: that saves a pass over the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..parallel_state.collectives import all_gather, reduce_scatter
from ..parallel_state.manager import Group
from .batch import NO_TARGET
from .memory import MOST_LOGITS
from .ops.compiling import compiled
from .ops.norms import rms_norm
from .tiles import Tiles

ROW_ALIGNMENT = 64  # tensor cores want aligned rows, whatever the vocabulary's size
LEAST_FACTOR = 1e-18  # of a row of the logits' gradient: nothing beside 1, and safe to divide by


class Loss(NamedTuple):
    objective: Tensor  # what to differentiate: the weighted cross-entropy and z-loss of this rank's targets
    sums: Tensor  # float64 [cross-entropy, squared log-sum-exp], summed over those targets


class Scores(NamedTuple):
    """By token. Where there is no target, both are zero."""

    losses: Tensor  # the cross-entropy, in fp32
    top: Tensor  # whether the target is the likeliest token


class _Rows(NamedTuple):
    columns: Tensor  # of the targets in this rank's logits
    own: Tensor  # whether the target is among them
    top: Tensor  # of this rank's logits
    lse: Tensor  # over the whole vocabulary
    picked: Tensor  # the target's logit


@dataclass(frozen=True, kw_only=True)
class HeadLoss:
    vocab_size: int
    first_id: int  # of this tp rank's rows of the head
    eps: float
    tp: Group = Group()
    tile_tokens: int = 4096
    z_loss: float = 0.0
    compile: bool = False
    norm_backend: str = "torch"

    def __call__(self, x: Tensor, norm: Tensor, head: Tensor, targets: Tensor, weight: Tensor) -> Loss:
        """`x` is [tokens / tp, hidden], `targets` [tokens]. Every rank of the tp group gets the same result."""
        return Loss(*_EagerGradients.apply(x, norm, head, targets, weight, self))  # pyright: ignore

    @torch.no_grad()
    def scores(self, x: Tensor, norm: Tensor, head: Tensor, targets: Tensor) -> Scores:
        (tiles, buffer), losses = self._tiles(x, head), targets.new_empty(len(targets), dtype=torch.float32)
        top = torch.empty_like(targets, dtype=torch.bool)
        for span in tiles.spans:
            hidden = all_gather(self._norm(x[span], norm.detach()), self.tp).wait()
            logits = torch.mm(hidden, head.T, out=buffer[: len(hidden), : len(head)])
            rows = self._softmax(logits, tiles.read(targets, span))
            tiles.write(losses, span, rows.lse - rows.picked)
            tiles.write(top, span, rows.picked >= all_gather(rows.top[None], self.tp).wait().amax(0))
        return Scores(torch.where(targets != NO_TARGET, losses, 0), top & (targets != NO_TARGET))

    def run(self, x: Tensor, norm: Tensor, head: Tensor, targets: Tensor, weight: Tensor, grads: list[Tensor]) -> Loss:
        """The loss. `grads` receives the gradient of `x`, and, unless they are frozen, those of `norm` and `head`."""
        (tiles, buffer), sums = self._tiles(x, head), x.new_zeros(2, dtype=torch.float64)
        grad_x, *grad_weights = grads
        norm, head = norm.detach().requires_grad_(bool(grad_weights)), head.detach()
        for span in tiles.spans:
            tile = x[span].detach().requires_grad_()
            with torch.enable_grad():
                normed = self._norm(tile, norm)
            hidden = all_gather(normed.detach(), self.tp).wait()
            logits = torch.mm(hidden, head.T, out=buffer[: len(hidden), : len(head)])
            tile_sums, factors = self._cross_entropy(logits, tiles.read(targets, span), weight)
            sums += tile_sums
            grad_normed = reduce_scatter((logits @ head).mul_(factors), self.tp)
            if not grad_weights:
                (grad_x[span],) = torch.autograd.grad(normed, [tile], grad_normed.wait())
                continue
            hidden = torch.mul(hidden, factors, out=torch.empty_like(hidden))
            _add_product(grad_weights[1], logits.T, hidden, first=span.start == 0)
            grad_x[span], grad_norm = torch.autograd.grad(normed, [tile, norm], grad_normed.wait())
            grad_weights[0] += grad_norm
        return Loss(((sums[0] + self.z_loss * sums[1]) * weight).float(), sums)

    def _tiles(self, x: Tensor, head: Tensor) -> tuple[Tiles, Tensor]:
        """And a buffer for one tile's logits."""
        most_tokens = MOST_LOGITS // (self.vocab_size // self.tp.size + 2 * ROW_ALIGNMENT)
        tiles = Tiles(len(x), min(self.tile_tokens, most_tokens), self.tp.size)
        # The extra step keeps a power-of-two vocabulary from mapping every row to the same cache lines.
        return tiles, x.new_empty(tiles.spans[0].stop * self.tp.size, (len(head) // ROW_ALIGNMENT + 1) * ROW_ALIGNMENT)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._fused(rms_norm)(x, weight, self.eps, self.norm_backend)

    def _softmax(self, logits: Tensor, targets: Tensor) -> _Rows:
        """`logits` is left holding exp(logit - top)."""
        columns = targets - self.first_id
        own = (columns >= 0) & (columns < logits.shape[1])
        columns = torch.where(own, columns, 0)[:, None]
        picked = torch.where(own, logits.gather(1, columns)[:, 0].float(), 0)
        top, total = self._fused(_exponentiate)(logits)
        by_rank = all_gather(torch.stack([top + total.log(), picked])[None], self.tp).wait()
        return _Rows(columns, own, top, by_rank[:, 0].logsumexp(0), by_rank[:, 1].sum(0))

    def _cross_entropy(self, logits: Tensor, targets: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The tile's sums, and a column of factors. `logits` is left such that, times those, it is its own gradient."""
        columns, own, top, lse, picked = self._softmax(logits, targets)
        with_z_loss = 1 + 2 * self.z_loss * lse
        factors = with_z_loss * (top - lse).exp()
        factors = torch.where(factors.abs() < LEAST_FACTOR, LEAST_FACTOR, factors)  # another tp rank has all the mass
        # Worked out apart in fp32: for a well-predicted token, p - 1 would cancel to nothing in bf16.
        at_target = ((with_z_loss * (picked - lse).exp() - 1) / factors).to(logits.dtype)
        logits.scatter_(1, columns, torch.where(own[:, None], at_target[:, None], logits.gather(1, columns)))
        counted = targets != NO_TARGET
        sums = torch.where(counted, torch.stack([lse - picked, lse.square()]), 0).sum(1, dtype=torch.float64)
        return sums, (counted * weight * factors)[:, None]

    def _fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function) if self.compile else function


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Replace each row with exp(row - top), and give each row's top and sum in fp32.

    Inductor knows these lines as a softmax. It then finds the top and the sum in one pass, and overwrites the logits in
    a second. If it does not recognise them, the powers go through a buffer as large as the logits.
    """
    wide = logits.float()
    top = wide.amax(dim=1, keepdim=True)
    powers = wide.sub_(top).exp_()
    total = powers.sum(dim=1, keepdim=True)
    if powers is not logits:
        logits.copy_(powers)
    return top[:, 0], total[:, 0]


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """The `first` one overwrites `total`, which then need not be cleared."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right


class _EagerGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm: Tensor, head: Tensor, targets: Tensor, weight: Tensor, loss: HeadLoss
    ) -> tuple[Tensor, Tensor]:
        ctx.grads = [torch.empty_like(x)]
        if head.requires_grad:
            ctx.grads += [torch.zeros_like(norm, dtype=torch.float32), torch.empty_like(head, dtype=torch.float32)]
        objective, sums = loss.run(x, norm, head, targets, weight, ctx.grads)
        ctx.mark_non_differentiable(sums)
        return objective, sums

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads
        return *(grad.mul_(upstream[0]) for grad in grads), *[None] * (6 - len(grads))
