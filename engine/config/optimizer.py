"""The `optimizer` section."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from ...models.settings import OpenSettings
from ..optim import adamw, galore, muon  # noqa: F401 (they register themselves)
from ..optim.interface import OPTIMIZERS, Optimizer
from ..optim.schedules import SCHEDULES, Schedule
from .numbers import Count


class OptimizerConfig(OpenSettings, Optimizer, Schedule):
    """The optimizer, its schedule, and the guards against bad steps."""

    registries = {"name": OPTIMIZERS, "schedule": SCHEDULES}

    name: str = "adamw"
    """`adamw`, `muon`, `galore`, or a plugin's."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    schedule: str = "cosine"
    """After the warm-up: `constant`, `linear`, `cosine`, `wsd`, which holds the peak and then falls, or a plugin's."""
    warmup_steps: Count = 100
    """Step t of the warm-up uses `lr × t / warmup_steps`."""
    warmup_tokens: Count | None = None
    """The warm-up in tokens instead of `warmup_steps`. Without a batch ramp, it is rounded up to whole steps."""
    min_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    """The last step's rate as a share of `lr`, for the schedules that fall."""
    spike_factor: float | None = Field(default=None, gt=1)
    """Skip a step whose gradient norm exceeds this many times the median of the recent ones."""
    spike_window: int = Field(default=50, ge=2, le=10000)
    """How many steps that median covers. The guard starts when it has seen that many."""
    max_skipped_steps: PositiveInt = 5
    """This many skipped steps in a row, non-finite or spikes, stop the run."""
    divergence_steps: Count = 100
    """Stop the run after this many steps of [divergence](training.md#divergence). 0 turns that off."""

    def rate(self, done: int, total: int, warmup: int) -> float:
        """Returns the rate of the step that ends at `done`. The three have one unit, which is steps or tokens."""
        if done <= warmup:
            return self.lr * done / warmup
        height = self.height(done, warmup, total)
        return self.lr if height == 1 else self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * height)
