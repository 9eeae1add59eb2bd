"""AdamW's fused kernels, by torch or by NVIDIA's apex. The state is the same with either."""

from importlib import import_module

import torch
from torch.optim.adamw import adamw

from ...models.ops.libraries import INSTALL_APEX, apex_problem, gpu_problem, refusal
from .interface import Shard, Step


def choose_adam(asked: str, device: torch.device) -> str:
    if asked == "apex":
        unfit, missing = gpu_problem(device), apex_problem()
        if unfit or missing:
            raise refusal("adam", asked, [unfit, missing], missing and INSTALL_APEX, "torch")
    return asked


def _by_torch(shards: list[Shard], step: Step, betas: tuple[float, float], eps: float, decay: float) -> None:
    """Clipping is folded into the same pass."""
    device = shards[0].grad.device
    adamw(
        [shard.weight for shard in shards],
        [shard.grad for shard in shards],
        [shard.state["exp_avg"] for shard in shards],
        [shard.state["exp_avg_sq"] for shard in shards],
        [],
        list(torch.full([len(shards)], float(step.number - 1), device=device)),
        fused=True,
        grad_scale=torch.full((), step.grad_divisor, device=device) if step.grad_divisor > 1 else None,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=step.lr,
        weight_decay=decay,
        eps=eps,
        maximize=False,
    )


def _by_apex(shards: list[Shard], step: Step, betas: tuple[float, float], eps: float, decay: float) -> None:
    """FusedAdam would own the state and the parameter lists, so this calls the kernel beneath it."""
    grads = [shard.grad.div_(step.grad_divisor) if step.grad_divisor > 1 else shard.grad for shard in shards]
    moments = [[shard.state[name] for shard in shards] for name in ("exp_avg", "exp_avg_sq")]
    overflow_flag, decoupled_decay, bias_correction = grads[0].new_zeros(1, dtype=torch.int32), 1, 1
    import_module("apex.multi_tensor_apply").multi_tensor_applier(
        import_module("amp_C").multi_tensor_adam,
        overflow_flag,
        [[grad.contiguous() for grad in grads], [shard.weight for shard in shards], *moments],
        step.lr,
        *betas,
        eps,
        step.number,
        decoupled_decay,
        bias_correction,
        decay,
    )


KERNELS = {"torch": _by_torch, "apex": _by_apex}
