"""A checkpoint's weights as an export reads them: a block of rows at a time, in the export's dtype."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from ...models.architecture import Architecture
from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from .chunks import row_blocks
from .files import Damage
from .reader import Checkpoint

SHARD_BYTES = 5 * 10**9  # an export's files are about this large


@dataclass
class Weights:
    checkpoint: Checkpoint
    architecture: Architecture
    dtype: torch.dtype

    def __post_init__(self) -> None:
        for name, shape in self.shapes.items():
            if self.checkpoint.shapes.get(f"weights/{name}") != shape:
                raise Damage(f"{self.checkpoint.path} lacks {name} with the shape {list(shape)} that its config gives")

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.architecture.parameter_shapes()

    def blocks(self, name: str, rows: range) -> Iterator[range]:
        return row_blocks(rows, 4 * math.prod(self.shapes[name][1:]))

    def read(self, name: str, rows: range) -> torch.Tensor:
        shape = self.shapes[name]
        values = torch.empty(len(rows), *shape[1:], dtype=torch.float32, device="cpu")
        self.checkpoint.load({f"weights/{name}": Piece(values, (rows.start, *[0] * len(shape[1:])), shape)})
        if self.dtype == torch.float16 and (largest := values.abs().max()) > torch.finfo(torch.float16).max:
            raise Refusal(f"{name} has a value of {largest:.6g}, which is beyond fp16; use --dtype bf16")
        return values.to(self.dtype)
