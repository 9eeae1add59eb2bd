"""The `checkpoint` section."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from ...models.settings import Settings
from .numbers import Count

MINUTES = 25.0  # With the step under way and the write, about half an hour is at risk.


class CheckpointConfig(Settings):
    """When to save, and what to keep."""

    every: Count = 500
    """Steps between checkpoints. There is always one at the end; 0 turns all saving off."""
    every_minutes: Annotated[NonNegativeFloat | None, BeforeValidator(lambda m: MINUTES if m is None else m)] = MINUTES
    """Also save when this much time has passed since the last save. 0 turns that off; null is the default."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay, besides milestones, pinned ones and the last sound one."""
    milestone_every: Annotated[Count, Field(gt=0)] | None = None
    """Steps between checkpoints that are kept for good."""
    milestones: list[Count] = []
    """Further steps whose checkpoints are kept for good."""
    background: bool = True
    """Write while training goes on."""
    rollback_to: str | None = None
    """Go back to this checkpoint of the run, such as `step-000500`, once. Later ones are set aside."""
