"""Lets a Transformers model train on sequences whose logits do not fit, without computing anything twice."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..corpora import IGNORED


def use_tiled_loss(
    model: transformers.PreTrainedModel, tile_tokens: int, compile: bool, learned_only: bool = False
) -> None:
    """It replaces the model's own forward pass, since FSDP has gathered the head's weight only inside that."""
    summed_loss = torch.compile(_summed_loss, dynamic=learned_only) if compile else _summed_loss

    def forward(
        input_ids: Tensor,
        shift_labels: Tensor,
        num_items_in_batch: Tensor,
        position_ids: Tensor | None = None,
        **_: object,
    ) -> CausalLMOutputWithPast:
        hidden = model.model(input_ids=input_ids, position_ids=position_ids, use_cache=False).last_hidden_state
        hidden, targets = hidden.flatten(0, 1), shift_labels.flatten()
        if learned_only:
            hidden, targets = hidden[targets != IGNORED], targets[targets != IGNORED]
        total = _TiledLoss.apply(hidden, model.lm_head.weight, targets, tile_tokens, summed_loss)
        return CausalLMOutputWithPast(loss=total / num_items_in_batch)

    model.forward = forward


def _summed_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="sum")


class _TiledLoss(torch.autograd.Function):
    """Each tile's gradients are taken at once, so that its logits can go."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, tile_tokens: int, summed_loss: Callable[..., Tensor]
    ) -> Tensor:
        weight, total = weight.detach().requires_grad_(), hidden.new_zeros((), dtype=torch.float32)
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for start in range(0, len(hidden), tile_tokens):
            rows = slice(start, start + tile_tokens)
            tile = hidden[rows].detach().requires_grad_()
            with torch.enable_grad():
                loss = summed_loss(tile, weight, targets[rows])
            grad_hidden[rows], grad_tile = torch.autograd.grad(loss, [tile, weight])
            grad_weight += grad_tile
            total += loss.detach()
        ctx.save_for_backward(grad_hidden, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad * upstream[0] for grad in ctx.saved_tensors), None, None, None
