"""Tests a fused AdamW before a run trusts it."""

from collections.abc import Iterator

import torch

from ...models.self_test import Comparison, normal_numbers, verdict
from ...models.spec import Param
from ...parallel_state.manager import ProcessGroupManager
from .adamw import AdamW
from .sharded import ShardedOptimizer


def self_test_adam(backend: str, device: torch.device) -> str | None:
    """Takes three clipped steps beside torch's plain AdamW in float64. Each setting is large enough to be missed."""

    def comparisons() -> Iterator[Comparison]:
        normal = normal_numbers(device, torch.float32)
        lr, config = 0.1, AdamW(betas=(0.8, 0.9), eps=0.01, weight_decay=0.3, clip_grad=1)
        params = {"a matrix": Param((300, 250), role="matrix"), "a vector": Param((37,))}
        weights = {name: normal(*param.shape) for name, param in params.items()}
        plain = {name: weight.detach().double() for name, weight in weights.items()}
        groups = [{"params": [x], "weight_decay": config.weight_decay * (x.dim() > 1)} for x in plain.values()]
        reference = torch.optim.AdamW(groups, lr, config.betas, config.eps, foreach=False)
        optimizer = ShardedOptimizer(config, weights, params, ProcessGroupManager.alone(device), backend=backend)
        for grad_norm in 30.0, 0.5, 4.0:
            grads = {name: normal(*weight.shape) for name, weight in weights.items()}
            for name, weight in plain.items():
                weight.grad = grads[name].double() / max(1, grad_norm)
            optimizer.step(grads, lr, grad_norm)
            reference.step()
            for name, weight in plain.items():
                yield f"the update of {name}", weights[name], weight
                for key, moment in optimizer.state[name].items():
                    yield f"{key} of {name}", moment, reference.state[weight][key]

    return verdict(f"AdamW by {backend}", comparisons(), tolerance=1e-4)
