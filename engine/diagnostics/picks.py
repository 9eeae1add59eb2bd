"""Lets one rank use the experts that a layout picked.

Where two experts nearly tie, rounding decides, and one such token moves a gradient by more than any tolerance. So the
gradients are compared under the same picks, and the picks by how many of them differ.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...models.ffn.experts import experts_in
from ...parallel_state.collectives import all_reduce
from ...parallel_state.manager import ProcessGroupManager
from ..config.schema import Config
from ..runtime.batches import StepBatch

Picks = dict[int, Tensor]  # By layer, it has [the step's tokens and one row for padding, top_k], on the host.


def ask_for_picks(batch: StepBatch, config: Config, groups: ProcessGroupManager, given: Picks | None = None) -> None:
    """Has the routers record their picks, and use the `given` ones instead."""
    for micro, rows in zip(batch.micro_batches, _rows(batch, config, groups), strict=True):
        micro.picks = {layer: picks[rows].to(groups.device) for layer, picks in (given or {}).items()}


def recorded_picks(batch: StepBatch, config: Config, groups: ProcessGroupManager) -> Picks:
    """Returns the picks of all ranks, sorted for each token. All ranks call it after the step."""
    tokens, found = config.step_tokens, {}
    for layer, experts in experts_in(config.model.spec).items():
        # Picks are summed as their distance below the count, so that 0 stands for padding and for other ranks' tokens.
        below = torch.zeros(tokens + 1, experts.top_k, dtype=torch.int32, device=groups.device)
        for micro, rows in zip(batch.micro_batches, _rows(batch, config, groups), strict=True):
            if micro.picks and layer in micro.picks:
                below[rows.to(groups.device)] = experts.count - micro.picks[layer].int()
        found[layer] = (experts.count - all_reduce(below, groups.world)).cpu().sort().values.to(torch.int16)
    return found


def differing_share(first: Picks, second: Picks) -> float:
    """Returns the share of all layers' tokens whose sets of experts differ."""
    return torch.cat([(first[layer] != second[layer]).any(1) for layer in first]).double().mean().item()


def _rows(batch: StepBatch, config: Config, groups: ProcessGroupManager) -> Iterator[Tensor]:
    """Yields, for each micro-batch, where the tokens that this rank routes lie in the step."""
    length = config.data.seq_len
    for micro, samples in zip(batch.micro_batches, batch.sample_indices, strict=True):
        places, starts = torch.from_numpy(micro.places), torch.tensor([*samples, 0], device="cpu") * length
        rows = starts[(places // length).clamp(max=len(samples))] + places % length
        rows = torch.where(micro.sequences < micro.sequence_count, rows, config.step_tokens)
        yield rows.chunk(groups.tp.size)[groups.tp.rank]
