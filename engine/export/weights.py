"""A checkpoint's weights as an export reads them: a block of rows at a time, in the export's dtype."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Self, TypeVar

import torch

from ...models.adapters import adapter_names
from ...models.architecture import Architecture
from ...models.ops import nf4
from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..checkpoint.chunks import row_blocks
from ..checkpoint.files import CorruptCheckpoint
from ..checkpoint.reader import Checkpoint
from ..checkpoint.team import Team
from ..weights.base import Base, run_config
from ..weights.base_identity import identify_base
from ..weights.model_record import ModelRecord

SHARD_BYTES = 5 * 10**9  # An export's files are about this large.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
T = TypeVar("T")


class ExportedWeights:
    """What was trained: the whole model, or its adapters."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.checkpoint, self.dtype = checkpoint, dtype
        self.config = config = run_config(checkpoint)
        # It is as the run computed it, which for `dynamic` RoPE depends on the run's length.
        fields = config.model.model_dump(include=set(config.model.family_keys))
        self.architecture = Architecture.model_validate(fields).at_length(config.data.seq_len)
        self.trained_length = ModelRecord.of(checkpoint).trained_length
        self.shapes = config.trained_shapes()
        self._zeros: set[str] = set()
        for name, shape in self.shapes.items():
            if checkpoint.shapes.get(f"weights/{name}") != shape:
                raise CorruptCheckpoint(
                    f"{checkpoint.path} lacks {name} with the shape {list(shape)} that its config gives"
                )

    def recast(self, architecture: Architecture) -> Self:
        """Returns the same model, in an architecture that differs by having more biases. Those are zero."""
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
        """Reads the rows in fp32."""
        self.checkpoint.load({f"weights/{name}": (piece := Piece.for_rows(self.shapes[name], rows))})
        return piece.data


class Frozen(ExportedWeights):
    """The base of a checkpoint's adapters, as the run held it."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, base: Base) -> None:
        super().__init__(checkpoint, dtype)
        identify_base(base, checkpoint, Team())
        self.shapes = self.architecture.parameter_shapes()
        self._base, self._base_dtype = base, run_dtype(checkpoint)
        self._held: dict[str, Piece] = {}
        self._packed = self.architecture.spec.linears if self.config.lora.quantize == "nf4" else {}

    def _values(self, name: str, rows: range) -> torch.Tensor:
        values = self._whole(name)[rows.start : rows.stop]
        if name in self._packed:
            values = nf4.dequantize(nf4.quantize(values), self.shapes[name][1], self._base_dtype)
        return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def _whole(self, name: str) -> torch.Tensor:
        """A layer is read at a time, since each read checks the whole base's index."""
        if name not in self._held:
            layer = match[0] if (match := re.match(r"model\.layers\.\d+\.", name)) else name
            self._held.clear()
            for other, shape in self.shapes.items():
                if other.startswith(layer) and other not in self._zeros:
                    self._held[other] = Piece.whole(torch.empty(shape, dtype=self._base_dtype, device="cpu"))
            self._base.fill(self._held)
        return self._held[name].data


class Merged(Frozen):
    """The base, plus what the adapters add."""

    def _values(self, name: str, rows: range) -> torch.Tensor:
        lora, shape, values = self.config.lora, self.shapes[name], super()._values(name, rows)
        a_key, b_key = (f"weights/{matrix}" for matrix in adapter_names(name))
        if a_key not in self.checkpoint.shapes:
            return values
        a, b = Piece.for_rows((lora.rank, shape[1]), range(lora.rank)), Piece.for_rows((shape[0], lora.rank), rows)
        self.checkpoint.load({a_key: a, b_key: b})
        return values.addmm_(b.data, a.data, alpha=lora.alpha / lora.rank)


def run_dtype(checkpoint: Checkpoint) -> torch.dtype:
    if (name := str(checkpoint.state.get("dtype")).lower()) not in DTYPES:
        raise Refusal(f"{checkpoint.path} does not record the run's dtype; give --dtype fp32 or --dtype bf16")
    return DTYPES[name]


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
