"""The `profile` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from ...models.settings import Settings
from .numbers import Count


class ProfileConfig(Settings):
    """Traces and memory snapshots of chosen steps, in `profile/` of `run.dir`."""

    steps: list[Annotated[Count, Field(gt=0)]] = []
    """The steps to profile. The first step after each start also compiles and warms up."""
    ranks: list[NonNegativeInt | Literal["all"]] = Field(default=[0], min_length=1)
    """The ranks to profile, or `all`."""
    memory: bool = True
    """Write a memory snapshot beside each trace."""
    details: bool = False
    """Add Python's calls and the tensors' shapes to the trace. The step slows, and the trace grows many times."""
