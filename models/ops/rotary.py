"""Rotary positions. Angles are worked out in float64: at position 131,071 fp32 is already off by a hundredth."""

import math

import torch
from torch import Tensor

from ..rope import Rope, RopeScaling


class Rotary:
    def __init__(self, rope: Rope, seq_len: int, device: torch.device) -> None:
        frequencies, self._magnitude = _frequencies(rope.at_length(seq_len))
        self._frequencies = frequencies.to(device)

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns cosines and sines, each [tokens, 1, rope.size / 2] in fp32."""
        angles = positions[:, None, None] * self._frequencies
        return (angles.cos() * self._magnitude).float(), (angles.sin() * self._magnitude).float()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the start of each head in [tokens, heads, head_size]. Dimension i pairs with i + the tables' width."""
    pairs = cos.shape[-1]
    first, second, *rest = x.split([pairs, pairs, *filter(None, [x.shape[-1] - 2 * pairs])], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], dim=-1).to(x.dtype)


def _frequencies(rope: Rope) -> tuple[Tensor, float]:
    size, base, scaling, trained = rope
    exponents = torch.arange(0, size, 2, dtype=torch.float64) / size
    plain = base**-exponents
    if scaling is None:
        return plain, 1.0
    stretched = plain / scaling.factor
    match scaling.rope_type:
        case "linear":
            return stretched, 1.0
        case "llama3":
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            assert low is not None and high is not None
            turns = trained * plain / math.tau
            return stretched.lerp(plain, ((turns - low) / (high - low)).clamp(0, 1)), 1.0
        case _:  # It is `yarn`, since `at_length` has turned `dynamic` into plain RoPE.
            return plain.lerp(stretched, _yarn_ramp(scaling, size, base, trained)), _yarn_magnitude(scaling)


def _yarn_ramp(scaling: RopeScaling, size: int, base: float, trained: int) -> Tensor:
    """Returns 0 for the pairs that are left alone, and 1 for those that are fully stretched."""
    first, last = (
        size / 2 * math.log(trained / (turns * math.tau), base)
        for turns in (scaling.beta_fast or 32, scaling.beta_slow or 1)
    )
    if scaling.truncate is not False:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((torch.arange(size // 2, dtype=torch.float64) - first) / (last - first or 0.001)).clamp(0, 1)


def _yarn_magnitude(scaling: RopeScaling) -> float:
    growth = 0.1 * math.log(scaling.factor)
    if scaling.attention_factor is not None:
        return scaling.attention_factor
    if scaling.mscale and scaling.mscale_all_dim:
        return (1 + growth * scaling.mscale) / (1 + growth * scaling.mscale_all_dim)
    return 1 + growth
