"""A checkpoint's weights as an export reads them: a block of rows at a time, in the export's dtype."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

import torch

from ...models.adapters import adapter_names
from ...models.architecture import Architecture
from ...models.hf_tensors import Box, blocks_of
from ...models.ops import nf4
from ...parallel_state.errors import Refusal
from ..checkpoint import boxes
from ..checkpoint.blocks import room_for
from ..checkpoint.files import CorruptCheckpoint
from ..checkpoint.reader import Checkpoint
from ..job.team import Team
from ..weights.base import Base
from ..weights.base_identity import identify_base
from ..weights.model_record import ModelRecord
from ..weights.stored_config import run_config

SHARD_BYTES = 5 * 10**9  # An export's files are about this large.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
T = TypeVar("T")


class ExportedWeights:
    """What was trained: the whole model, or its adapters. With `earlier` checkpoints, it is the mean of them all."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, earlier: Sequence[Checkpoint] = ()) -> None:
        self.checkpoint, self.dtype, self._averaged = checkpoint, dtype, (*earlier, checkpoint)
        self.config = config = run_config(checkpoint)
        # It is as the run computed it, which for `dynamic` RoPE depends on the run's length.
        fields = config.model.model_dump(include=set(config.model.family_keys))
        self.architecture = Architecture.model_validate(fields).at_length(config.data.seq_len)
        record = ModelRecord.of(checkpoint)
        self.trained_length, self.left_out = record.trained_length, record.left_out
        self._buffers = {name for name, param in self.architecture.spec.params.items() if param.role == "buffer"}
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

    def dtype_of(self, name: str) -> torch.dtype:
        """A routing bias moves in steps that 16 bits would round away, and so would pick other experts."""
        return torch.float32 if name in self._buffers else self.dtype

    @property
    def block_values(self) -> int:
        return boxes.CHUNK_BYTES // torch.float32.itemsize

    def blocks(self, box: Box) -> Iterator[Box]:
        return blocks_of(box, self.block_values)

    def read(self, name: str, box: Box) -> torch.Tensor:
        values = torch.zeros(len(box[0]), device="cpu") if name in self._zeros else self._values(name, box)
        if not (largest := values.abs().max()).isfinite():
            raise _not_finite(name, self.checkpoint, largest)
        if largest > torch.finfo(self.dtype_of(name)).max:
            kind, wider = ("fp16", "bf16") if self.dtype == torch.float16 else ("bf16", "fp32")
            raise Refusal(f"{name} has a value of {largest:.6g}, which is beyond {kind}; use --dtype {wider}")
        return values.to(self.dtype_of(name))

    def _values(self, name: str, box: Box) -> torch.Tensor:
        """Reads the box in fp32."""
        if len(self._averaged) == 1:
            return _trained(self.checkpoint, name, box)
        total = torch.zeros([len(span) for span in box], dtype=torch.float64, device="cpu")
        for checkpoint in self._averaged:
            total += _trained(checkpoint, name, box)
        return total.div_(len(self._averaged)).float()


class JoinedAdapters(ExportedWeights):
    """The mean of several adapters' updates, as one adapter. The mean of A times the mean of B would not be that.

    Joined along the rank, they multiply to the sum of the updates, and `alpha` over the higher rank makes it the mean.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, earlier: Sequence[Checkpoint]) -> None:
        super().__init__(checkpoint, dtype, earlier)
        self._rank = self.config.lora.rank
        self.config.lora = self.config.lora.model_copy(update={"rank": self._rank * len(self._averaged)})
        self.shapes = self.config.trained_shapes()

    def _values(self, name: str, box: Box) -> torch.Tensor:
        axis, parts = len(box) - (2 if ".lora_A." in name else 1), []
        for number, checkpoint in enumerate(self._averaged):
            first = number * self._rank
            if own := range(max(0, box[axis].start - first), min(self._rank, box[axis].stop - first)):
                parts.append(_trained(checkpoint, name, (*box[:axis], own, *box[axis + 1 :])))
        return torch.cat(parts, axis)


class Frozen(ExportedWeights):
    """The base of a checkpoint's adapters, as the run held it."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, base: Base, earlier: Sequence[Checkpoint] = ()
    ) -> None:
        super().__init__(checkpoint, dtype, earlier)
        identify_base(base, checkpoint, Team())
        self.shapes = self.architecture.parameter_shapes()
        self._base, self._base_dtype = base, run_dtype(checkpoint)
        self._packed = self.architecture.spec.linears if self.config.lora.quantize == "nf4" else {}

    def _values(self, name: str, box: Box) -> torch.Tensor:
        if name not in self._packed:
            return self._of_base(name, box).float()
        *rows, columns = box
        whole = nf4.whole_blocks(columns, self.shapes[name][-1])
        packed = nf4.quantize(self._of_base(name, (*rows, whole)))
        return nf4.dequantize(packed, len(columns), self._base_dtype, columns.start - whole.start).float().contiguous()

    def _of_base(self, name: str, box: Box) -> torch.Tensor:
        """Reads the box in the run's dtype, before any NF4."""
        piece = room_for(box, self.shapes[name], torch.float32 if name in self._buffers else self._base_dtype)
        self._base.fill({name: piece})
        return piece.data


class Merged(Frozen):
    """The base, plus what the adapters add."""

    def _values(self, name: str, box: Box) -> torch.Tensor:
        lora, values = self.config.lora, super()._values(name, box)
        a_name, b_name = adapter_names(name)
        if f"weights/{a_name}" not in self.checkpoint.shapes:
            return values
        *experts, rows, columns = box
        # Added to the base one by one, each would be rounded to the base's precision.
        update = torch.zeros_like(values)
        for checkpoint in self._averaged:  # It is the updates that are averaged, and not their factors.
            a = _trained(checkpoint, a_name, (*experts, range(lora.rank), columns))
            b = _trained(checkpoint, b_name, (*experts, rows, range(lora.rank)))
            (update.baddbmm_ if experts else update.addmm_)(b, a, alpha=lora.alpha / lora.rank / len(self._averaged))
        return values.add_(update)


def _trained(checkpoint: Checkpoint, name: str, box: Box) -> torch.Tensor:
    key = f"weights/{name}"
    checkpoint.load({key: (piece := room_for(box, checkpoint.shapes[key]))})
    if not (extremes := torch.stack(piece.data.aminmax())).isfinite().all():
        raise _not_finite(name, checkpoint, extremes.abs().max())
    return piece.data


def _not_finite(name: str, checkpoint: Checkpoint, value: torch.Tensor) -> Refusal:
    return Refusal(
        f"{name} in {checkpoint.path} holds {value}, so the model computes nothing; "
        "export an earlier one of those that `ithaca checkpoints RUN_DIR` lists"
    )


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
