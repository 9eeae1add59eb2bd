"""The `optimizer` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ...models.settings import Settings
from .numbers import Count

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Settings):
    """AdamW, its schedule, and the guards in front of it."""

    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The decay of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.1
    """For parameters of two or more dimensions."""
    clip_grad: NonNegativeFloat | None = 1.0
    """The largest global gradient norm. 0 or null turns clipping off."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """What follows the warm-up. `wsd` holds the peak, then falls linearly."""
    warmup_steps: Count = 100
    """Step t of the warm-up uses `lr × t / warmup_steps`."""
    warmup_tokens: Count | None = Field(default=None, exclude=True)
    """The warm-up in tokens instead of `warmup_steps`, rounded up to whole steps."""
    min_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    """The last step's rate as a share of `lr`, for the schedules that fall."""
    decay_share: float = Field(default=0.1, gt=0, le=1)
    """`wsd`: the share of the run, at its end, in which the rate falls."""
    spike_factor: float | None = Field(default=None, gt=1)
    """Skip a step whose gradient norm exceeds this many times the median of the recent ones."""
    spike_window: int = Field(default=50, ge=2, le=10000)
    """How many steps that median covers. The guard starts when it has seen that many."""
    max_skipped_steps: PositiveInt = 5
    """This many skipped steps in a row, non-finite or spikes, stop the run."""
    divergence_steps: Count = 100
    """A runaway loss stops the run after this many steps, and a dead gradient after a tenth of them. 0 is never."""
