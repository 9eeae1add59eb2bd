"""An adapter's checkpoint read as a whole model: the frozen base as the run held it, plus what the adapters add."""

import re
from dataclasses import dataclass
from functools import cached_property

import torch

from ...models.adapters import adapter_names
from ...models.ops import nf4
from ...parallel_state.pieces import Piece
from ..checkpoint.team import Team
from ..weights.base import Base
from ..weights.base_identity import identify_base
from .weights import ExportedWeights, blank_rows


@dataclass
class Frozen(ExportedWeights):
    """The base alone."""

    base: Base
    base_dtype: torch.dtype

    def __post_init__(self) -> None:
        super().__post_init__()
        identify_base(self.base, self.checkpoint, Team())
        self._held: dict[str, Piece] = {}
        self._packed = self.architecture.spec.linears if self.config.lora.quantize == "nf4" else {}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.architecture.parameter_shapes()

    def _values(self, name: str, rows: range) -> torch.Tensor:
        values = self._whole(name)[rows.start : rows.stop]
        if name in self._packed:
            values = nf4.dequantize(nf4.quantize(values), self.shapes[name][1], self.base_dtype)
        return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def _whole(self, name: str) -> torch.Tensor:
        """A layer is read at a time, since each read checks the whole base's index."""
        if name not in self._held:
            layer = match[0] if (match := re.match(r"model\.layers\.\d+\.", name)) else name
            self._held.clear()
            for other, shape in self.shapes.items():
                if other.startswith(layer) and other not in self._zeros:
                    self._held[other] = Piece.whole(torch.empty(shape, dtype=self.base_dtype, device="cpu"))
            self.base.fill(self._held)
        return self._held[name].data


class Merged(Frozen):
    def _values(self, name: str, rows: range) -> torch.Tensor:
        lora, shape, values = self.config.lora, self.shapes[name], super()._values(name, rows)
        a_key, b_key = (f"weights/{matrix}" for matrix in adapter_names(name))
        if a_key not in self.checkpoint.shapes:
            return values
        a, b = blank_rows((lora.rank, shape[1]), range(lora.rank)), blank_rows((shape[0], lora.rank), rows)
        self.checkpoint.load({a_key: a, b_key: b})
        return values.addmm_(b.data, a.data, alpha=lora.alpha / lora.rank)
