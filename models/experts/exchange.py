"""Sends tokens to the ranks that have their experts, and brings the results back.

A token goes to a rank once, with all its picks, and returns as their weighted sum. So it crosses to at most `ep` ranks,
and not `top_k` times.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...parallel_state.collectives import Pending, all_gather, all_to_all, overlapped
from ...parallel_state.manager import Group
from .permutation import Permutation
from .rounds import Counts, Round, Rounds
from .router import tally

# It maps a round and what arrived to the results. Once they are on their way, it is resumed to do the rest.
Work = Callable[[Round, list[Tensor]], Iterator[list[Tensor]]]


def count_by_chunk(picks: Tensor, experts: int, ep: int, tile: int, chunk: int, in_a_tile: int) -> Tensor:
    """Returns [chunks, experts + ep]: this rank's picks of each expert, and its tokens for each rank."""
    tokens, chunks = torch.arange(len(picks), device=picks.device), -(-len(picks) // tile) * in_a_tile
    rows = tokens // tile * in_a_tile + tokens % tile // chunk
    by_rank = tally(_destinations(picks, experts, ep), rows, chunks, ep)
    return torch.cat([tally(picks, rows, chunks, experts), by_rank], dim=1).int()


def agree_on_counts(own: Tensor, rounds: Rounds, ep: Group) -> Counts:
    """The host waits here, and nowhere else in a layer."""
    experts = rounds.experts.count
    picks, tokens = all_gather(own[None], ep).wait().split([experts, ep.size], dim=2)
    table = torch.cat([picks.sum(0), tokens[ep.rank], tokens[:, :, ep.rank].T], dim=1).cpu()
    return Counts(*(part.numpy() for part in table.split([experts, ep.size, ep.size], dim=1)))


def exchange(
    rounds: Sequence[Round], picks: Tensor, tensors: Sequence[Tensor], work: Work, experts: int, ep: Group
) -> Iterator[tuple[slice, list[Tensor]]]:
    """Yields each round's tokens and results. While one round is worked on, the next arrives and the last returns."""

    def send(round: Round) -> tuple[Permutation | None, list[Pending[Tensor]]]:
        order = (
            Permutation(_destinations(picks[round.tokens], experts, ep.size), sum(round.sent)) if ep.size > 1 else None
        )
        copies = (order.spread(x[round.tokens]) if order else x[round.tokens] for x in tensors)
        return order, [all_to_all(x, [*round.sent], [*round.received], ep) for x in copies]

    def run(round: Round, order: Permutation | None, arriving: list[Pending[Tensor]]) -> list[Pending[Tensor]]:
        returning = []
        for results in work(round, [each.wait() for each in arriving]):
            returning = [all_to_all(results.pop(0), [*round.received], [*round.sent], ep) for _ in range(len(results))]
        return [each.then(order.sum) for each in returning] if order else returning

    for round, returning in overlapped(rounds, send, lambda round, sent: run(round, *sent)):
        yield round.tokens, [each.wait() for each in returning]


def _destinations(picks: Tensor, experts: int, ep: int) -> Tensor:
    """Returns [tokens, ep], with r in column r if rank r has one of the token's experts, and otherwise `ep`."""
    owners = picks.long() * ep // experts
    return picks.new_full((len(picks), ep + 1), ep).scatter(1, owners, owners.to(picks.dtype))[:, :-1]
