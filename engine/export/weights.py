"""A checkpoint's weights as an export reads them: a block of rows at a time, in the export's dtype."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

import torch

from ...models.architecture import Architecture
from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..checkpoint.chunks import row_blocks
from ..checkpoint.files import CorruptCheckpoint
from ..checkpoint.reader import Checkpoint
from ..config.schema import Config
from ..weights.model_record import ModelRecord

SHARD_BYTES = 5 * 10**9  # an export's files are about this large
T = TypeVar("T")


@dataclass
class ExportedWeights:
    """What was trained: the whole model, or its adapters."""

    checkpoint: Checkpoint
    config: Config
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._zeros: set[str] = set()
        for name, shape in self.config.trained_shapes().items():
            if self.checkpoint.shapes.get(f"weights/{name}") != shape:
                raise CorruptCheckpoint(
                    f"{self.checkpoint.path} lacks {name} with the shape {list(shape)} that its config gives"
                )

    @cached_property
    def architecture(self) -> Architecture:
        """As the run computed it, which for `dynamic` RoPE depends on the run's length."""
        fields = self.config.model.model_dump(include=set(self.config.model.family_keys))
        return Architecture.model_validate(fields).at_length(self.config.data.seq_len)

    @cached_property
    def trained_length(self) -> int:
        return ModelRecord.of(self.checkpoint).trained_length

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.config.trained_shapes()

    def recast(self, architecture: Architecture) -> Self:
        """The same model, in an architecture that differs by having more biases. Those are zero."""
        other = copy.copy(self)
        other.architecture, other.shapes = architecture, architecture.parameter_shapes()
        other._zeros = other.shapes.keys() - self.shapes.keys()
        return other

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name]) * self.dtype.itemsize

    def blocks(self, name: str, rows: range) -> Iterator[range]:
        return row_blocks(rows, 4 * math.prod(self.shapes[name][1:]))

    def read(self, name: str, rows: range) -> torch.Tensor:
        values = torch.zeros(len(rows), device="cpu") if name in self._zeros else self._values(name, rows)
        if not (largest := values.abs().max()).isfinite():
            raise Refusal(
                f"{name} in {self.checkpoint.path} holds {largest}, so the model computes nothing; "
                "export an earlier one of those that `ithaca checkpoints RUN_DIR` lists"
            )
        if largest > torch.finfo(self.dtype).max:
            kind, wider = ("fp16", "bf16") if self.dtype == torch.float16 else ("bf16", "fp32")
            raise Refusal(f"{name} has a value of {largest:.6g}, which is beyond {kind}; use --dtype {wider}")
        return values.to(self.dtype)

    def _values(self, name: str, rows: range) -> torch.Tensor:
        """In fp32."""
        self.checkpoint.load({f"weights/{name}": (piece := blank_rows(self.shapes[name], rows))})
        return piece.data


def blank_rows(shape: tuple[int, ...], rows: range) -> Piece:
    values = torch.empty(len(rows), *shape[1:], dtype=torch.float32, device="cpu")
    return Piece(values, (rows.start, *[0] * len(shape[1:])), shape)


def in_shards(sizes: dict[T, int]) -> list[list[T]]:
    """Groups the keys, in order, into files of at most `SHARD_BYTES`, or of one key."""
    shards, filled = [], math.inf
    for key, size in sizes.items():
        if filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(key)
        filled += size
    return shards
