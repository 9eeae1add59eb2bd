"""OLMo 3: OLMo 2's layers, of which three in four slide."""

from typing import Any

from pydantic import Field, PositiveInt

from ..settings import register
from .local_global import LocalGlobal
from .olmo2 import Olmo2

_NOT_IN_TRANSFORMERS = ("sliding_window_pattern", "rope_local_base_freq")  # `layer_types` and `rope_parameters` say it.


@register("olmo3")
class Olmo3(LocalGlobal, Olmo2):
    sliding_window_pattern: PositiveInt = 4
    rope_local_base_freq: float = Field(default=500000.0, gt=1)

    hf_defaults = Olmo2.hf_defaults | {"rope_theta": 500000.0, "sliding_window": 4096, "layer_types": None}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        return super().from_hf({key: value for key, value in given.items() if key not in _NOT_IN_TRANSFORMERS})

    def to_hf(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_hf().items() if key not in _NOT_IN_TRANSFORMERS}
