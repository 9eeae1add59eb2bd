"""The `run`, `checkpoint`, `log` and `profile` sections, which say what a run writes, and where."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)

from ...models.settings import Settings
from .numbers import Count, PositiveCount

MINUTES = 25.0  # With the step under way and the write, saving this often puts about half an hour at risk.


class RunConfig(Settings):
    """The run's folder and its limits."""

    dir: str = Field(default="runs/default", min_length=1)
    """Default: `runs/` and the config's name. Training into a folder that has checkpoints resumes."""
    named_after: str | None = None
    """Set by Ithaca, so that two config files with the same name do not share the default `dir`."""
    stage: list[str] = Field(default=[], exclude=True)
    """Run only this [stage](stages.md) of a recipe, or these consecutive stages."""
    timeout_s: float = Field(default=600, gt=0, le=10**7)
    """The job ends if a rank makes no progress for this long."""
    long_timeout_s: float = Field(default=1800, gt=0, le=10**7)
    """The timeout during start-up, compilation and saving, if it is longer than `timeout_s`."""
    stop_at_step: PositiveCount | None = None
    """Save and exit after this step. The schedule is unchanged."""
    share_gpus: bool = False
    """Allow more ranks than GPUs, to try a layout on a small machine. They divide a GPU's memory and its time."""


class CheckpointConfig(Settings):
    """When to save, and what to keep."""

    dir: str | None = None
    """A folder or `s3://BUCKET/PATH` for this run's checkpoints alone. Default: `checkpoints` in `run.dir`."""
    every: Count = 500
    """Steps between checkpoints. There is always one at the end; 0 turns all saving off."""
    every_minutes: Annotated[NonNegativeFloat | None, BeforeValidator(lambda m: MINUTES if m is None else m)] = MINUTES
    """Also save when this much time has passed since the last save. 0 turns that off; null is the default."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay, besides milestones, pinned ones and the last sound one."""
    milestone_every: PositiveCount | None = None
    """Steps between checkpoints that are kept for good."""
    milestones: list[Count] = []
    """Further steps whose checkpoints are kept for good."""
    background: bool = True
    """Write while training goes on."""
    rollback_to: str | None = None
    """Go back to this checkpoint of the run, such as `step-000500`, once. Later ones are set aside."""

    def is_milestone(self, step: int) -> bool:
        return step in self.milestones or (self.milestone_every is not None and step % self.milestone_every == 0)


class WandbConfig(Settings):
    """Weights & Biases."""

    project: str = "ithaca"
    """The project's name."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """Default: the name of `run.dir`."""
    mode: Literal["online", "offline"] | None = None
    """Default: wandb's own, which `WANDB_MODE` sets."""


class LogConfig(Settings):
    """Where metrics go besides `metrics.jsonl`."""

    every: PositiveInt = 10
    """Steps between log lines, when the output is not a terminal."""
    layers_every: Count = 0
    """Steps between statistics by layer and training losses by source. With 0, only a skipped step has them."""
    tensorboard: bool = False
    """Write events under `run.dir`."""
    wandb: Annotated[
        WandbConfig | None, BeforeValidator(lambda on: {} if on is True else None if on is False else on)
    ] = None
    """`true`, or the settings below."""


class ProfileConfig(Settings):
    """Traces and memory snapshots of chosen steps, in `profile/` of `run.dir`."""

    steps: list[PositiveCount] = []
    """The steps to profile. The first step after each start also compiles and warms up."""
    ranks: list[NonNegativeInt | Literal["all"]] = Field(default=[0], min_length=1)
    """The ranks to profile, or `all`."""
    memory: bool = True
    """Write a memory snapshot beside each trace."""
    details: bool = False
    """Add Python's calls and the tensors' shapes to the trace. The step slows, and the trace grows many times."""
