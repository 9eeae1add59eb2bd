"""The `eval` section."""

from typing import Annotated, Literal

from pydantic import Field

from ...models.settings import Settings
from .numbers import Count, Length, PositiveCount


class EvalConfig(Settings):
    """Validation during training, and `ithaca eval`."""

    every: Count | None = None
    """Steps between validations, besides the last step; 0 turns validation off. Default: about a tenth of the run."""
    samples: PositiveCount | Literal["all"] | None = None
    """The most samples of each source, spread evenly over it. Default: 8 steps' worth in training, all in `eval`."""
    weights: str | None = None
    """`ithaca eval`: a run, a checkpoint, or `init` for `model.init`. Default: the newest in `run.dir`, else `init`."""
    tasks: list[Literal["loss", "passkey"]] = []
    """`ithaca eval`: what to measure. Default: the loss if there is data, and passkey if there is a tokenizer."""
    passkey_lengths: list[Length] = Field(default=[], max_length=100)
    """Tokens in a passkey prompt. Default: `data.seq_len`, and its half, quarter and eighth."""
    passkey_depths: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        default=[0.0, 0.25, 0.5, 0.75, 1.0], min_length=1, max_length=101
    )
    """Where the key stands, from 0, the start of the prompt, to 1, just before the question."""
    passkey_trials: int = Field(default=4, gt=0, le=10000)
    """Keys for each length and depth."""
    dir: str | None = None
    """Where `ithaca eval` writes. Default: a folder named after the weights, in `eval/` of `run.dir`."""
