"""The final norm, the vocabulary-parallel head and the cross-entropy, a tile of tokens at a time.

A tile's logits become their own gradient in one reused buffer, and that gradient is carried back to the hidden states
and the weights at once. So the logits of a whole sequence never exist, and nothing is computed twice. Each row of the
buffer lacks one factor, which goes on the narrow side of those two matmuls: that saves a pass over the logits.
Tokens that have a target are taken first, and the others never reach the head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..parallel_state.collectives import all_gather, reduce_scatter
from .batch import NO_TARGET
from .loss_terms import LossTerm, Tokens
from .memory import LOSS_BANDS, MOST_LOGITS
from .ops.compiling import compiled_if
from .ops.linears import Ops
from .ops.main_grad import add_product, has_main_grad, main_grad_of
from .spec import Norm
from .tiles import Tiles

ROW_ALIGNMENT = 64  # Tensor cores want aligned rows, whatever the vocabulary's size.
LEAST_FACTOR = 1e-18  # A row's factor is at least this, which is nothing beside 1, and is safe to divide by.


class Targets(NamedTuple):
    ids: Tensor  # Every rank of the tp group has the same.
    positions: Tensor
    weight: Tensor  # Each target counts for this much.
    counts: Sequence[int] | None = None  # Each tp rank's tokens have this many targets, if the host knows.
    losses: Tensor | None = None  # If it is given, each target's cross-entropy is left here.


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


class _Tile(NamedTuple):
    """It has equally many rows on each tp rank. Those without a target come last, and only keep its shape the same."""

    rows: Tensor  # They index this rank's tokens.
    counts: list[int]  # This many rows of each rank are computed.
    places: Tensor  # The computed rows lie here among the tp group's tokens.

    def computed(self, gathered: Tensor) -> Tensor:
        if sum(self.counts) == len(gathered) or len(self.counts) == 1:
            return gathered[: sum(self.counts)]
        return torch.cat([part[:n] for part, n in zip(gathered.chunk(len(self.counts)), self.counts, strict=True)])

    def padded(self, computed: Tensor) -> Tensor:
        """It is the adjoint of `computed`."""
        if len(computed) == len(self.rows) * len(self.counts):
            return computed
        whole = computed.new_zeros(len(self.counts), len(self.rows), computed.shape[1])
        for part, rows in zip(whole, computed.split(self.counts), strict=True):
            part[: len(rows)] = rows
        return whole.flatten(0, 1)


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
        """`x` is [tokens / tp, hidden]. Every rank of the tp group gets the same result.

        A head that has a `MainGrad` gets its gradient there at once, so the objective must then not be scaled.
        """
        return Loss(*_EagerGradients.apply(x, norm, head, targets, self))  # pyright: ignore

    @torch.no_grad()
    def scores(self, x: Tensor, norm: Tensor, head: Tensor, targets: Targets) -> Scores:
        ids, tp, buffer = targets.ids, self.ops.tp, self._buffer(x, head)
        losses, top = torch.zeros_like(ids, dtype=torch.float32), torch.zeros_like(ids, dtype=torch.bool)
        for tile in self._tiles(x, targets):
            hidden = tile.computed(all_gather(self._norm(x[tile.rows], norm.detach()), tp).wait())
            rows = self._softmax(self._logits(hidden, head, buffer), buffer, ids[tile.places])
            losses.index_copy_(0, tile.places, rows.lse - rows.picked)
            top.index_copy_(0, tile.places, rows.picked >= all_gather(rows.top[None], tp).wait().amax(0))
        return Scores(torch.where(ids != NO_TARGET, losses, 0), top & (ids != NO_TARGET))

    def all_logits(self, x: Tensor, norm: Tensor, head: Tensor) -> Tensor:
        """Returns [tokens, vocabulary] on every tp rank, so it is for a few tokens only."""
        tp, hidden = self.ops.tp, all_gather(self._norm(x, norm), self.ops.tp).wait()
        logits = hidden.new_zeros(len(hidden), -(-self.vocab_size // tp.size))  # The last rank may have fewer rows.
        self._logits(hidden, head, logits)
        return all_gather(logits.T, tp).wait()[: self.vocab_size].T

    def run(self, x: Tensor, norm: Tensor, head: Tensor, targets: Targets) -> tuple[Loss, list[Tensor | None]]:
        """Returns the loss, and what autograd gets for `x`, `norm` and `head`."""
        buffer, sums = self._buffer(x, head), x.new_zeros(1 + len(self.terms), dtype=torch.float64)
        learns, tp, wide = head.requires_grad, self.ops.tp, torch.promote_types(x.dtype, torch.float32)
        grad_x, grad_norm = torch.zeros_like(x), torch.zeros_like(norm, dtype=wide) if learns else None
        grad_head = torch.zeros_like(head, dtype=wide) if learns and not has_main_grad(head) else None
        norm, head = norm.detach().requires_grad_(learns), head.detach()
        for tile in self._tiles(x, targets):
            own = x.detach()[tile.rows].requires_grad_()
            with torch.enable_grad():
                normed = self._norm(own, norm)
            hidden, ids = tile.computed(all_gather(normed.detach(), tp).wait()), targets.ids[tile.places]
            logits, counted = self._logits(hidden, head, buffer), ids != NO_TARGET
            cap_slope = (logits / self.softcap).square_().neg_().add_(1) if self.softcap else None
            rows = self._softmax(logits, buffer, ids)
            losses, slopes = self._losses(rows, hidden, ids, targets.positions[tile.places])
            sums += torch.where(counted, losses, 0).sum(1, dtype=torch.float64)
            if targets.losses is not None:
                targets.losses.index_copy_(0, tile.places, losses[0].float())
            factors = (counted * targets.weight * _into_gradient(logits, rows, slopes))[:, None]
            if cap_slope is not None:
                logits *= cap_slope
                del cap_slope
            grad_hidden = (logits @ head).mul_(factors)
            if slopes.hidden is not None and tp.rank == 0:  # Every rank has all of it, and the ranks are summed.
                grad_hidden += torch.where(counted[:, None], slopes.hidden * targets.weight, 0)
            grad_normed = reduce_scatter(tile.padded(grad_hidden), tp)
            del grad_hidden
            if learns:
                hidden = torch.mul(hidden, factors, out=torch.empty_like(hidden))
                total, first = main_grad_of(head).claim(head) if grad_head is None else (grad_head, False)
                add_product(total, first, logits.T, hidden)
            grads = torch.autograd.grad(normed, [own, norm][: 1 + learns], grad_normed.wait())
            grad_x.index_copy_(0, tile.rows, grads[0])
            if grad_norm is not None:
                grad_norm += grads[1]
            del grads
        return Loss((sums.sum() * targets.weight).float(), sums), [grad_x, grad_norm, grad_head]

    def _tile_rows(self, x: Tensor) -> int:
        """Counts one rank's rows in a tile."""
        most_tokens = MOST_LOGITS // (self.vocab_size // self.ops.tp.size + 2 * ROW_ALIGNMENT) - LOSS_BANDS
        return Tiles(len(x), min(self.tile_tokens, most_tokens), self.ops.tp.size).spans[0].stop

    def _tiles(self, x: Tensor, targets: Targets) -> Iterator[_Tile]:
        tp, size = self.ops.tp, self._tile_rows(x)
        counts = targets.counts or [len(x)] * tp.size
        order = (targets.ids == NO_TARGET).view(tp.size, -1).to(torch.uint8).argsort(dim=1, stable=True)
        for start in range(0, max(counts), size):
            rows = order[:, start : start + size]
            computed = [max(0, min(count - start, size)) for count in counts]
            places = [rows[rank, :count] + rank * len(x) for rank, count in enumerate(computed)]
            yield _Tile(rows[tp.rank], computed, torch.cat(places))

    def _buffer(self, x: Tensor, head: Tensor) -> Tensor:
        """Makes room for one tile's logits."""
        rows = self._tile_rows(x) * self.ops.tp.size
        # The extra step keeps a power-of-two vocabulary from mapping every row to the same cache lines.
        return x.new_empty(rows + -rows % LOSS_BANDS, (len(head) // ROW_ALIGNMENT + 1) * ROW_ALIGNMENT)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return compiled_if(self.compile, type(self.norm).__call__)(self.norm, x, weight, self.ops)

    def _logits(self, hidden: Tensor, head: Tensor, buffer: Tensor) -> Tensor:
        logits = torch.mm(hidden, head.T, out=buffer[: len(hidden), : len(head)])
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def _softmax(self, logits: Tensor, buffer: Tensor, targets: Tensor) -> _Rows:
        """`logits` has the first rows of `buffer`, and is left holding exp(logit - top)."""
        columns = targets - self.first_id
        own = (columns >= 0) & (columns < logits.shape[1])
        columns = torch.where(own, columns, 0)[:, None]
        picked = torch.where(own, logits.gather(1, columns)[:, 0].float(), 0)
        size = len(buffer) // LOSS_BANDS
        whole = buffer[: len(logits) + -len(logits) % size, : logits.shape[1]] if self.compile else logits
        exponentiate = compiled_if(self.compile, _exponentiate)
        by_band = [exponentiate(whole[start : start + size]) for start in range(0, len(whole), size)]
        top, total = (torch.cat(parts)[: len(logits)] for parts in zip(*by_band, strict=True))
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


class _EagerGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm: Tensor, head: Tensor, targets: Targets, loss: HeadLoss
    ) -> tuple[Tensor, Tensor]:
        (objective, sums), ctx.grads = loss.run(x, norm, head, targets)
        ctx.mark_non_differentiable(sums)
        return objective, sums

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads
        return *(grad if grad is None else grad.mul_(upstream[0]) for grad in grads), None, None
