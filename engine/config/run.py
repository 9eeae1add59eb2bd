"""The `run` section."""

from typing import Annotated

from pydantic import Field

from ...models.settings import Settings
from .numbers import Count


class RunConfig(Settings):
    """The run's folder and its limits."""

    dir: str = Field(default="runs/default", min_length=1)
    """Default: `runs/` and the config's name. Training into a folder that has checkpoints resumes."""
    named_after: str | None = None
    """Set by Ithaca: the config that gave the default `dir` its name. Another of that name cannot take the folder."""
    timeout_s: float = Field(default=600, gt=0, le=10**7)
    """The job ends if a rank makes no progress for this long."""
    long_timeout_s: float = Field(default=1800, gt=0, le=10**7)
    """The allowance for starting, compiling and saving, if longer than `timeout_s`."""
    stop_at_step: Annotated[Count, Field(gt=0)] | None = None
    """Save and leave after this step. The schedule is unchanged."""
    share_gpus: bool = False
    """Allow more ranks than GPUs, to try a layout on a small machine. They divide a GPU's memory and its time."""
