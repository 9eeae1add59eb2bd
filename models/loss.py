"""The final norm, the vocabulary-parallel head and the cross-entropy, a tile of tokens at a time.

A tile's logits become their own gradient in one reused buffer, and that gradient is carried back to the hidden states
and the weights at once. So the logits of a whole sequence never exist, and nothing is computed twice. Each row of the
buffer lacks one factor, which goes on the narrow side of those two matmuls: that saves a pass over the logits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..parallel_state.collectives import all_gather, reduce_scatter
from .batch import NO_TARGET
from .loss_terms import LossTerm, Tokens
from .memory import MOST_LOGITS
from .ops.compiling import compiled
from .ops.linears import Ops
from .spec import Norm
from .tiles import Tiles

ROW_ALIGNMENT = 64  # Tensor cores want aligned rows, whatever the vocabulary's size.
LEAST_FACTOR = 1e-18  # A row's factor is at least this, which is nothing beside 1, and is safe to divide by.


class Targets(NamedTuple):
    ids: Tensor  # Every rank of the tp group has the same.
    positions: Tensor
    weight: Tensor  # Each target counts for this much.


class Loss(NamedTuple):
    objective: Tensor  # It is the weighted sum of `sums`, and is what is differentiated.
    sums: Tensor  # They add up the cross-entropy and then each term, in float64, over this rank's targets.


class Scores(NamedTuple):
    """Each field has one value a token, which is zero where there is no target."""

    losses: Tensor  # It is the cross-entropy, in fp32.
    top: Tensor  # It tells whether the target is the likeliest token.


class _Rows(NamedTuple):
    columns: Tensor  # The targets lie here in this rank's logits.
    own: Tensor  # It tells whether the target is among them.
    top: Tensor  # It is the largest of this rank's logits.
    lse: Tensor  # It spans the whole vocabulary.
    picked: Tensor  # It is the target's logit.


class _Slopes(NamedTuple):
    """The gradient of a token's whole loss. The defaults are those of the cross-entropy alone."""

    lse: Any = 1
    picked: Any = -1
    hidden: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class HeadLoss:
    vocab_size: int
    first_id: int  # This tp rank's rows of the head start here.
    norm: Norm
    ops: Ops = Ops()
    softcap: float | None = None
    terms: Sequence[LossTerm] = ()
    tile_tokens: int = 4096
    compile: bool = False

    def __call__(self, x: Tensor, norm: Tensor, head: Tensor, targets: Targets) -> Loss:
        """`x` is [tokens / tp, hidden]. Every rank of the tp group gets the same result."""
        return Loss(*_EagerGradients.apply(x, norm, head, targets, self))  # pyright: ignore

    @torch.no_grad()
    def scores(self, x: Tensor, norm: Tensor, head: Tensor, targets: Tensor) -> Scores:
        (tiles, buffer), losses = self._tiles(x, head), targets.new_empty(len(targets), dtype=torch.float32)
        top, tp = torch.empty_like(targets, dtype=torch.bool), self.ops.tp
        for span in tiles.spans:
            hidden = all_gather(self._norm(x[span], norm.detach()), tp).wait()
            rows = self._softmax(self._logits(hidden, head, buffer), tiles.read(targets, span))
            tiles.write(losses, span, rows.lse - rows.picked)
            tiles.write(top, span, rows.picked >= all_gather(rows.top[None], tp).wait().amax(0))
        return Scores(torch.where(targets != NO_TARGET, losses, 0), top & (targets != NO_TARGET))

    def run(self, x: Tensor, norm: Tensor, head: Tensor, targets: Targets, grads: list[Tensor]) -> Loss:
        """Returns the loss. `grads` receives the gradient of `x`, and those of `norm` and `head` if they learn."""
        (tiles, buffer), sums = self._tiles(x, head), x.new_zeros(1 + len(self.terms), dtype=torch.float64)
        (grad_x, *grad_weights), tp = grads, self.ops.tp
        norm, head = norm.detach().requires_grad_(bool(grad_weights)), head.detach()
        for span in tiles.spans:
            tile = x[span].detach().requires_grad_()
            with torch.enable_grad():
                normed = self._norm(tile, norm)
            hidden, ids = all_gather(normed.detach(), tp).wait(), tiles.read(targets.ids, span)
            logits, counted = self._logits(hidden, head, buffer), ids != NO_TARGET
            cap_slope = (logits / self.softcap).square_().neg_().add_(1) if self.softcap else None
            rows = self._softmax(logits, ids)
            losses, slopes = self._losses(rows, hidden, ids, tiles.read(targets.positions, span))
            sums += torch.where(counted, losses, 0).sum(1, dtype=torch.float64)
            factors = (counted * targets.weight * _into_gradient(logits, rows, slopes))[:, None]
            if cap_slope is not None:
                logits *= cap_slope
                del cap_slope
            grad_hidden = (logits @ head).mul_(factors)
            if slopes.hidden is not None and tp.rank == 0:  # Every rank has all of it, and the ranks are summed.
                grad_hidden += torch.where(counted[:, None], slopes.hidden * targets.weight, 0)
            grad_normed = reduce_scatter(grad_hidden, tp)
            del grad_hidden
            if not grad_weights:
                (grad_x[span],) = torch.autograd.grad(normed, [tile], grad_normed.wait())
                continue
            hidden = torch.mul(hidden, factors, out=torch.empty_like(hidden))
            _add_product(grad_weights[1], logits.T, hidden, first=span.start == 0)
            grad_x[span], grad_norm = torch.autograd.grad(normed, [tile, norm], grad_normed.wait())
            grad_weights[0] += grad_norm
        return Loss((sums.sum() * targets.weight).float(), sums)

    def _tiles(self, x: Tensor, head: Tensor) -> tuple[Tiles, Tensor]:
        """Returns the tiles, and a buffer for one tile's logits."""
        most_tokens = MOST_LOGITS // (self.vocab_size // self.ops.tp.size + 2 * ROW_ALIGNMENT)
        tiles = Tiles(len(x), min(self.tile_tokens, most_tokens), self.ops.tp.size)
        # The extra step keeps a power-of-two vocabulary from mapping every row to the same cache lines.
        return tiles, x.new_empty(
            tiles.spans[0].stop * self.ops.tp.size, (len(head) // ROW_ALIGNMENT + 1) * ROW_ALIGNMENT
        )

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._fused(type(self.norm).__call__)(self.norm, x, weight, self.ops)

    def _logits(self, hidden: Tensor, head: Tensor, buffer: Tensor) -> Tensor:
        logits = torch.mm(hidden, head.T, out=buffer[: len(hidden), : len(head)])
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def _softmax(self, logits: Tensor, targets: Tensor) -> _Rows:
        """`logits` is left holding exp(logit - top)."""
        columns = targets - self.first_id
        own = (columns >= 0) & (columns < logits.shape[1])
        columns = torch.where(own, columns, 0)[:, None]
        picked = torch.where(own, logits.gather(1, columns)[:, 0].float(), 0)
        top, total = self._fused(_exponentiate)(logits)
        by_rank = all_gather(torch.stack([top + total.log(), picked])[None], self.ops.tp).wait()
        return _Rows(columns, own, top, by_rank[:, 0].logsumexp(0), by_rank[:, 1].sum(0))

    def _losses(self, rows: _Rows, hidden: Tensor, ids: Tensor, positions: Tensor) -> tuple[Tensor, _Slopes]:
        """Returns [1 + terms, tokens]. The terms see the logits as two numbers a token, so autograd stays small."""
        if not self.terms:
            return (rows.lse - rows.picked)[None], _Slopes()
        lse, picked, hidden = leaves = [x.detach().requires_grad_() for x in (rows.lse, rows.picked, hidden)]
        with torch.enable_grad():
            tokens = Tokens(lse - picked, lse, hidden, ids.clamp(min=0), positions)
            losses = torch.stack([tokens.cross_entropy, *(term.by_token(tokens).float() for term in self.terms)])
            return losses.detach(), _Slopes(*torch.autograd.grad(losses.sum(), leaves, allow_unused=True))

    def _fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function) if self.compile else function


def _into_gradient(powers: Tensor, rows: _Rows, slopes: _Slopes) -> Tensor:
    """Leaves `powers` such that, with each row times the factor that is returned, it is the logits' gradient."""
    factors = slopes.lse * (rows.top - rows.lse).exp()
    factors = torch.where(factors.abs() < LEAST_FACTOR, LEAST_FACTOR, factors)  # Another tp rank has all the mass.
    # It is worked out apart in fp32: for a well-predicted token, p - 1 would cancel to nothing in bf16.
    at_target = ((slopes.lse * (rows.picked - rows.lse).exp() + slopes.picked) / factors).to(powers.dtype)
    powers.scatter_(1, rows.columns, torch.where(rows.own[:, None], at_target[:, None], powers.gather(1, rows.columns)))
    return factors


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Replaces each row with exp(row - top), and gives each row's top and sum in fp32.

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
        ctx: Any, x: Tensor, norm: Tensor, head: Tensor, targets: Targets, loss: HeadLoss
    ) -> tuple[Tensor, Tensor]:
        ctx.grads = [torch.empty_like(x)]
        if head.requires_grad:
            ctx.grads += [torch.zeros_like(norm, dtype=torch.float32), torch.empty_like(head, dtype=torch.float32)]
        objective, sums = loss.run(x, norm, head, targets, ctx.grads)
        ctx.mark_non_differentiable(sums)
        return objective, sums

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads
        return *(grad.mul_(upstream[0]) for grad in grads), *[None] * (5 - len(grads))
