"""From a router's logits to each token's experts, their weights, and the router's losses. All of it is in fp32."""

import torch
from torch import Tensor

from ..ffn.experts import Balance, Experts


def pick(logits: Tensor, bias: Tensor | None, is_padding: Tensor, experts: Experts) -> Tensor:
    """Returns [tokens, top_k]. Padding picks `experts.count`, which is no expert, and so travels nowhere."""
    scores = _scores(logits, experts) if bias is None else _scores(logits, experts) + bias
    if experts.top_groups < experts.groups:
        grouped = scores.unflatten(1, (experts.groups, -1))
        best = grouped.topk(2).values.sum(2).topk(experts.top_groups, sorted=False).indices
        is_open = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, True)
        scores = torch.where(is_open[..., None], grouped, -torch.inf).flatten(1)
    picks = scores.topk(experts.top_k, sorted=False).indices
    return torch.where(is_padding[:, None], experts.count, picks).to(torch.int16)


def tally(picks: Tensor, rows: Tensor, row_count: int, columns: int) -> Tensor:
    """Counts [row_count, columns]. Each token has one of the `rows`, and a pick beyond the columns counts nowhere."""
    places = (rows[:, None] * (columns + 1) + picks).flatten()
    counts = places.new_zeros(row_count * (columns + 1)).scatter_add(0, places, torch.ones_like(places))
    return counts.view(row_count, -1)[:, :-1]


def weigh(
    logits: Tensor, picks: Tensor, rows: Tensor, loads: Tensor, experts: Experts, balance: Balance
) -> tuple[Tensor, Tensor]:
    """Returns the weight of each pick, and each of `balance.losses`, summed over these tokens.

    A token is held to the row of `loads` that `rows` gives it. Loads have no gradient, so with them known, the balance
    loss is a sum over tokens, which no way of splitting them can change.
    """
    scores, is_routed, losses = _scores(logits, experts), picks[:, 0] < experts.count, []
    gates = scores.gather(1, picks.clamp(max=experts.count - 1).long())
    if experts.normalises:
        gates = _shares(gates)
    if balance.aux_loss:
        probabilities = scores if experts.scoring == "softmax" else _shares(scores)
        losses.append(balance.aux_loss * experts.count * (probabilities * _shares(loads.float())[rows]).sum(1))
    if balance.z_loss:
        losses.append(balance.z_loss * logits.logsumexp(1).square())
    sums = torch.where(is_routed, torch.stack(losses), 0).sum(1, dtype=torch.float64) if losses else gates.new_empty(0)
    return gates * experts.scale, sums


def _scores(logits: Tensor, experts: Experts) -> Tensor:
    return logits.softmax(1) if experts.scoring == "softmax" else logits.sigmoid()


def _shares(x: Tensor) -> Tensor:
    return x / (x.sum(1, keepdim=True) + 1e-20)
