"""What the families share that rotate only the first part of each head."""

from typing import Any, Self

from pydantic import Field, model_validator

from ..architecture import Architecture
from ..rope import Rope


class PartialRotary(Architecture):
    partial_rotary_factor: float = Field(default=0.5, gt=0, le=1)
    """`glm4_moe`, the hybrids: this share of each head is rotated. In the hybrids, 0.25."""

    @property
    def rope(self) -> Rope:
        return super().rope._replace(size=int(self.head_size * self.partial_rotary_factor))

    @model_validator(mode="after")
    def _rotates_pairs(self) -> Self:
        if (rotated := self.rope.size) % 2 or not rotated:
            raise ValueError(
                f"partial_rotary_factor={self.partial_rotary_factor} rotates {rotated} of a head's {self.head_size} "
                "dimensions, which must be a positive even number"
            )
        return self

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        given, key = dict(given), "partial_rotary_factor"
        name = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
        if isinstance(rope := given.get(name), dict) and key in rope:  # As in Transformers, its value in there wins.
            given |= {key: rope[key], name: {other: value for other, value in rope.items() if other != key}}
        if key in given and given[key] is None:  # Transformers takes its default only if the key is absent.
            given[key] = 1.0
        return super().from_hf(given)
