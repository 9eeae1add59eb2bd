"""Warns of a resume at which the learning rate leaves its schedule."""

from typing import Any

from ..config.optimizer import OptimizerConfig
from ..config.schema import Config
from ..optim.schedules import SCHEDULES

JUMP = 1.1  # A rate that changes by a larger factor at a resume is shown.


def rate_jump(config: Config, stored: dict[str, Any], step: int) -> str | None:
    """A warning, if the rate leaves the schedule of a checkpoint, whose config and step these are."""
    try:
        old, old_steps = OptimizerConfig.model_validate(stored["optimizer"]), int(stored["train"]["steps"])
    except (ValueError, LookupError, TypeError):
        return None
    if step >= config.last_step:
        return None
    end = max(old_steps, old.warmup_steps)  # A warm-up that was cut short goes on.
    last, planned = (old.rate(min(each, end), old_steps) for each in (step, step + 1))
    new = config.optimizer.rate(step + 1, config.train.steps)
    if min(last, planned) / JUMP <= new <= max(last, planned) * JUMP:
        return None
    line = f"warning: the learning rate jumps from {last:.3g} at step {step} to {new:.3g} at step {step + 1}"
    shaping = ("lr", "schedule", "warmup_steps", "min_lr_ratio", *SCHEDULES.all()[old.schedule].model_fields)
    if keys := [key for key in shaping if getattr(old, key) != getattr(config.optimizer, key, None)]:
        line += f", with another optimizer.{' and optimizer.'.join(keys)}"
        return line + f", and {config.train.steps} steps for {old_steps}" * (old_steps != config.train.steps)
    return (
        f"{line}, since the schedule now spans {config.train.steps} steps and not {old_steps}. "
        f"To go on at the last rate, give optimizer.schedule=constant optimizer.lr={last:.3g} optimizer.warmup_steps=0."
    )
