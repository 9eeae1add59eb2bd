"""The learning rate as a function of the step alone, so that a resume has nothing to rebuild."""

import math

from .config.schema import OptimizerConfig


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
