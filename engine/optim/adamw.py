"""Fused AdamW on plain fp32 shards, by torch or by NVIDIA's apex. The state is the same with either."""

from collections.abc import Iterator
from importlib import import_module

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ...models.ops.libraries import INSTALL_APEX, apex_problem, gpu_problem, refusal
from ...models.parameters import local
from ...models.self_test import Comparison, normal_numbers, verdict
from ..config.schema import OptimizerConfig


def choose_adam(asked: str, device: torch.device) -> str:
    if asked == "apex":
        unfit, missing = gpu_problem(device), apex_problem()
        if unfit or missing:
            raise refusal("adam", asked, [unfit, missing], missing and INSTALL_APEX, "torch")
    return asked


class AdamW:
    def __init__(
        self, weights: dict[str, torch.nn.Parameter], config: OptimizerConfig, offload: bool, backend: str = "torch"
    ) -> None:
        self._weights, self._config, self._offload, self._backend = weights, config, offload, backend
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
        weights, count = [local(self._weights[name]) for name in names], len(names)
        tensors = [weights, [grads[name] for name in names], on_device[:count], on_device[count:]]
        (self._by_apex if self._backend == "apex" else self._by_torch)(tensors, lr, decay, shrink)
        if self._offload:
            for moment, updated in zip(stored, on_device, strict=True):
                moment.copy_(updated, non_blocking=True)

    def _by_torch(self, tensors: list[list[Tensor]], lr: float, decay: float, shrink: float) -> None:
        """Clipping is folded into the same pass."""
        weights, grads, exp_avg, exp_avg_sq = tensors
        device = grads[0].device
        adamw(
            weights,
            grads,
            exp_avg,
            exp_avg_sq,
            [],
            list(torch.full([len(grads)], float(self.updates), device=device)),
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

    def _by_apex(self, tensors: list[list[Tensor]], lr: float, decay: float, shrink: float) -> None:
        """FusedAdam would own the state and the parameter lists, so this calls the kernel beneath it."""
        weights, grads, exp_avg, exp_avg_sq = tensors
        clipped = [(grad.div_(shrink) if shrink > 1 else grad).contiguous() for grad in grads]
        overflow_flag = grads[0].new_zeros(1, dtype=torch.int32)
        step, decoupled_decay, bias_correction = self.updates + 1, 1, 1
        import_module("apex.multi_tensor_apply").multi_tensor_applier(
            import_module("amp_C").multi_tensor_adam,
            overflow_flag,
            [clipped, weights, exp_avg, exp_avg_sq],
            lr,
            *self._config.betas,
            self._config.eps,
            step,
            decoupled_decay,
            bias_correction,
            decay,
        )

    @torch.no_grad()
    def _moment(self, weight: Tensor) -> Tensor:
        shard = local(weight)
        return torch.zeros(shard.shape, pin_memory=shard.is_cuda) if self._offload else torch.zeros_like(shard)


def self_test_adam(backend: str, device: torch.device) -> str | None:
    """Three clipped steps beside torch's plain AdamW in float64. Every setting is large enough to be missed."""

    def comparisons() -> Iterator[Comparison]:
        normal = normal_numbers(device, torch.float32)
        config = OptimizerConfig(lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.3, clip_grad=1)
        weights = {"a matrix": torch.nn.Parameter(normal(300, 250)), "a vector": torch.nn.Parameter(normal(37))}
        plain = {name: weight.detach().double() for name, weight in weights.items()}
        groups = [{"params": [x], "weight_decay": config.weight_decay * (x.dim() > 1)} for x in plain.values()]
        reference = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, foreach=False)
        optimizer = AdamW(weights, config, False, backend)
        for grad_norm in 30.0, 0.5, 4.0:
            grads = {name: normal(*weight.shape) for name, weight in weights.items()}
            for name, weight in plain.items():
                weight.grad = grads[name].double() / max(1, grad_norm)
            optimizer.step(grads, config.lr, grad_norm)
            reference.step()
            for name, weight in plain.items():
                yield f"the update of {name}", weights[name], weight
                yield f"the first moment of {name}", optimizer.exp_avg[name], reference.state[weight]["exp_avg"]
                yield f"the second moment of {name}", optimizer.exp_avg_sq[name], reference.state[weight]["exp_avg_sq"]

    return verdict(f"AdamW by {backend}", comparisons(), tolerance=1e-4)
