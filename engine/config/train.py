"""The `train` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidatorFunctionWrapHandler, WrapValidator

from ...models.settings import Settings
from .numbers import Count, Length, PositiveCount

MOST_SEQUENCES, MOST_SIZES = 2**20, 1000


def _in_order(given: Any, parse: ValidatorFunctionWrapHandler) -> dict[int, int]:
    sizes: dict[int, int] = parse(given)
    if len(sizes) < len(given):
        raise ValueError("two entries begin at the same number of tokens; keep one")
    if 0 not in sizes:
        raise ValueError("it needs the first batch too, under 0, as in {0: 1M, 100B: 4M}")
    if len(sizes) > MOST_SIZES:
        raise ValueError(f"it has more than the limit of {MOST_SIZES:,} entries")
    return dict(sorted(sizes.items()))


class TrainConfig(Settings):
    """The budget, the batch and the precision."""

    steps: PositiveCount = 1000
    """Optimizer steps."""
    tokens: PositiveCount | None = None
    """The budget in tokens instead of `steps`, rounded up to whole steps. `20B` is 20 × 10⁹."""
    global_batch: int = Field(default=8, gt=0, le=MOST_SEQUENCES)
    """Sequences in a step, on all ranks together."""
    global_batch_tokens: Length | None = Field(default=None, exclude=True)
    """The batch in tokens instead of `global_batch`: a multiple of `data.seq_len`. `4M` is 4,194,304."""
    batch_schedule: Annotated[dict[Count, Length], WrapValidator(_in_order)] | None = None
    """A batch ramp, as `{tokens trained so far: tokens per step}`. For example, `{0: 1M, 100B: 4M}`."""
    micro_batch: PositiveInt = 1
    """Sequences in one forward pass."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the random weights and the order of the data."""
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the device computes it natively. Master weights and their state are fp32."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is a GPU if torch sees one."""
    compile: bool | Literal["auto"] = "auto"
    """`torch.compile` for each block and the loss. `auto` compiles on a GPU."""
    deterministic: bool = False
    """Use only kernels that give the same bits each time. It costs speed on a GPU and nothing on a CPU."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, which is the mean squared log-sum-exp of the logits."""

    def batch_sizes(self, seq_len: int) -> dict[int, int]:
        """Returns the sequences in a step, by the number of tokens from which on that holds."""
        if not self.batch_schedule:
            return {0: self.global_batch}
        return {start: sequences_in(tokens, seq_len, "batch_schedule") for start, tokens in self.batch_schedule.items()}


def sequences_in(tokens: int, seq_len: int, key: str) -> int:
    if tokens % seq_len:
        raise ValueError(
            f"train.{key} has a batch of {tokens} tokens, which is not a multiple of data.seq_len={seq_len}; "
            f"the nearest is {max(1, round(tokens / seq_len)) * seq_len}"
        )
    if tokens > MOST_SEQUENCES * seq_len:
        raise ValueError(f"train.{key} has a batch of more than the limit of {MOST_SEQUENCES:,} sequences")
    return tokens // seq_len
