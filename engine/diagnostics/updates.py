"""Tests an optimizer on a layout against the same optimizer on whole weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...parallel_state.manager import ProcessGroupManager
from ...parallel_state.pieces import Piece
from ..optim.sharded import ShardedOptimizer
from ..runtime.trainer import Trainer

STEPS = 2  # The second uses the state.
RATE = 0.1  # A small update would be lost in the rounding of its weight.


def update_errors(
    trainer: Trainer, grads: dict[str, Tensor], on_rank_0: Callable[[dict[str, Piece]], dict[str, Tensor]]
) -> dict[str, float]:
    """Returns each update's relative error on rank 0, which has the whole gradients. All ranks call it."""
    before, device = on_rank_0(trainer.weight_pieces()), trainer.groups.device
    trainer.optimizer.dtype = torch.float32  # In bf16, another order of one sum would hide a fault.
    _run(trainer.optimizer, trainer.gradients.shards())
    errors = {}
    for name, found in on_rank_0(trainer.weight_pieces()).items():
        weight = before[name].to(device, copy=True)
        alone = ShardedOptimizer(
            trainer.config.optimizer, {name: weight}, trainer.params, ProcessGroupManager.alone(device)
        )
        _run(alone, {name: grads[name].to(device)})
        expected = weight.cpu()
        error = (found - expected).norm() / (expected - before[name]).norm().clamp(min=1e-30)
        errors[f"the update of {name}"] = error.item()
    return errors


def _run(optimizer: ShardedOptimizer, grads: dict[str, Tensor]) -> None:
    for _ in range(STEPS):
        optimizer.step({name: grad.clone() for name, grad in grads.items()}, RATE, grad_norm=0)
