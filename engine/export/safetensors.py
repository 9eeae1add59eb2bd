"""Writes safetensors a block at a time. The library's own writer needs all of a file's tensors in memory at once."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...models.hf_tensors import WeightPart
from ...models.spec import Shape
from ..checkpoint.files import writing
from ..storage.locations import Location
from .weights import ExportedWeights

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class LazyTensor(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    blocks: Iterator[torch.Tensor]  # They give its values in order, once.

    @classmethod
    def of(cls, weights: ExportedWeights, part: WeightPart) -> "LazyTensor":
        blocks = (weights.read(part.weight, box) for box in part.blocks(weights.block_values))
        if part.is_transposed:
            blocks = (block.mT.flatten() for block in blocks)
        return cls(part.shape, weights.dtype_of(part.weight), blocks)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_safetensors(tensors: dict[str, LazyTensor], path: Location) -> None:
    """The widest dtype goes first, so that every tensor is aligned."""
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.size
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with writing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            for block in tensor.blocks:
                file.write(block.view(torch.uint8).numpy().data)
