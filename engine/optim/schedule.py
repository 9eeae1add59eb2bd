"""The learning rate as a function of the step alone, so that a resume has nothing to rebuild."""

import math
from typing import Any

from ..config.schema import Config, OptimizerConfig

JUMP = 1.1  # A rate that changes by a larger factor at a resume is shown.


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """The rate of `step`, counted from 1. It peaks on the warm-up's last step and is lowest on the run's last."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    start = config.warmup_steps
    if config.schedule == "wsd":
        start = max(start, total_steps - max(1, round(config.decay_share * total_steps)))
    if config.schedule == "constant" or step <= start:
        return config.lr
    progress = (step - start) / (total_steps - start)
    left = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


def rate_jump(config: Config, stored: dict[str, Any], step: int) -> str | None:
    """A warning, if the rate leaves the schedule of a checkpoint, whose config and step these are."""
    try:
        old, old_steps = OptimizerConfig.model_validate(stored["optimizer"]), int(stored["train"]["steps"])
    except (ValueError, LookupError, TypeError):
        return None
    if step >= config.last_step:
        return None
    end = max(old_steps, old.warmup_steps)  # A warm-up that was cut short goes on.
    last, planned = (learning_rate(old, min(each, end), old_steps) for each in (step, step + 1))
    new = learning_rate(config.optimizer, step + 1, config.train.steps)
    if min(last, planned) / JUMP <= new <= max(last, planned) * JUMP:
        return None
    line = f"warning: the learning rate jumps from {last:.3g} at step {step} to {new:.3g} at step {step + 1}"
    shaping = ("lr", "schedule", "warmup_steps", "min_lr_ratio", "decay_share")
    if keys := [key for key in shaping if getattr(old, key) != getattr(config.optimizer, key)]:
        line += f", with another optimizer.{' and optimizer.'.join(keys)}"
        return line + f", and {config.train.steps} steps for {old_steps}" * (old_steps != config.train.steps)
    return (
        f"{line}, since the schedule now spans {config.train.steps} steps and not {old_steps}. "
        f"To go on at the last rate, give optimizer.schedule=constant optimizer.lr={last:.3g} optimizer.warmup_steps=0."
    )
