"""torch's fused AdamW on plain fp32 shards, with clipping folded into the same pass."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ..models.parameters import local
from .config.schema import OptimizerConfig


class AdamW:
    def __init__(self, weights: dict[str, torch.nn.Parameter], config: OptimizerConfig, offload: bool) -> None:
        self._weights, self._config, self._offload = weights, config, offload
        self.updates = 0
        self.exp_avg = {name: self._moment(weight) for name, weight in weights.items()}
        self.exp_avg_sq = {name: self._moment(weight) for name, weight in weights.items()}

    @torch.no_grad()
    def step(self, grads: dict[str, Tensor], lr: float, grad_norm: float) -> None:
        limit = self._config.clip_grad
        shrink = (grad_norm + 1e-6) / limit if limit else 1.0
        for decays in (True, False):
            names = [name for name, grad in grads.items() if grad.numel() and (grad.dim() > 1) == decays]
            # Offloaded moments visit the device one parameter at a time.
            for batch in [[name] for name in names] if self._offload else filter(None, [names]):
                self._update(batch, grads, lr, self._config.weight_decay * decays, shrink)
        self.updates += 1

    def _update(self, names: list[str], grads: dict[str, Tensor], lr: float, decay: float, shrink: float) -> None:
        device = grads[names[0]].device
        stored = [moments[name] for moments in (self.exp_avg, self.exp_avg_sq) for name in names]
        on_device = [moment.to(device, non_blocking=True, copy=self._offload) for moment in stored]
        adamw(
            [local(self._weights[name]) for name in names],
            [grads[name] for name in names],
            on_device[: len(names)],
            on_device[len(names) :],
            [],
            list(torch.full([len(names)], float(self.updates), device=device)),
            fused=True,
            grad_scale=torch.full((), shrink, device=device) if shrink > 1 else None,
            amsgrad=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=self._config.eps,
            maximize=False,
        )
        if self._offload:
            for moment, updated in zip(stored, on_device, strict=True):
                moment.copy_(updated, non_blocking=True)

    @torch.no_grad()
    def _moment(self, weight: Tensor) -> Tensor:
        shard = local(weight)
        return torch.zeros(shard.shape, pin_memory=shard.is_cuda) if self._offload else torch.zeros_like(shard)
