"""A checkpoint's weights as an export reads them: a block of rows at a time, in the export's dtype."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from pydantic import ValidationError

from ...models.architecture import Architecture
from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..config.schema import Config
from .chunks import row_blocks
from .files import Damage, printable
from .reader import Checkpoint

SHARD_BYTES = 5 * 10**9  # an export's files are about this large


@dataclass
class Weights:
    """What was trained: the whole model, or its adapters."""

    checkpoint: Checkpoint
    config: Config
    dtype: torch.dtype

    def __post_init__(self) -> None:
        for name, shape in self.config.trained_shapes().items():
            if self.checkpoint.shapes.get(f"weights/{name}") != shape:
                raise Damage(f"{self.checkpoint.path} lacks {name} with the shape {list(shape)} that its config gives")

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.model_validate(self.config.model.model_dump(include=set(Architecture.model_fields)))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.config.trained_shapes()

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name]) * self.dtype.itemsize

    def blocks(self, name: str, rows: range) -> Iterator[range]:
        return row_blocks(rows, 4 * math.prod(self.shapes[name][1:]))

    def read(self, name: str, rows: range) -> torch.Tensor:
        values = self._values(name, rows)
        if self.dtype == torch.float16 and (largest := values.abs().max()) > torch.finfo(torch.float16).max:
            raise Refusal(f"{name} has a value of {largest:.6g}, which is beyond fp16; use --dtype bf16")
        return values.to(self.dtype)

    def _values(self, name: str, rows: range) -> torch.Tensor:
        """In fp32."""
        self.checkpoint.load({f"weights/{name}": (piece := blank_rows(self.shapes[name], rows))})
        return piece.data


def blank_rows(shape: tuple[int, ...], rows: range) -> Piece:
    values = torch.empty(len(rows), *shape[1:], dtype=torch.float32, device="cpu")
    return Piece(values, (rows.start, *[0] * len(shape[1:])), shape)


def run_config(checkpoint: Checkpoint) -> Config:
    """The sections that say what a checkpoint's weights mean."""
    sections = {
        name: checkpoint.config[name] for name in ("model", "data", "train", "lora") if name in checkpoint.config
    }
    try:
        return Config.model_validate(sections)
    except ValidationError as error:
        raise Refusal(
            f"{checkpoint.path} has a config that this version cannot read ({printable(str(error), 300)}); "
            "export it with the version that trained it"
        ) from None
