"""Writes the files of `torch.distributed.checkpoint`: the shards, and torch's index of them.

`dcp.save` would need all tensors in memory at once, and hide which error it met.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import BytesStorageMetadata, ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from ...parallel_state.torch_private import storage_info
from ..checkpoint.dcp.chunks import Chunk, StoredTensor
from ..checkpoint.files import writing
from ..storage.locations import Location

DCP_VERSION = "1.0.0"


class PlannedChunk(NamedTuple):
    """Names a box of a tensor that will be stored as one chunk."""

    key: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    full_shape: tuple[int, ...]


def shard_name(number: int) -> str:
    return f"__{number}_0.distcp"


def write_shard(
    path: Location, boxes: Iterable[PlannedChunk], values_of: Callable[[PlannedChunk], torch.Tensor]
) -> list[Chunk]:
    """Each box's values need a storage of their own, since `torch.save` writes whole storages."""
    chunks, name = [], path.name
    with writing(path) as file:
        for box in boxes:
            torch.save(values_of(box), archive := io.BytesIO())  # It would bury a full disk under an error of its own.
            chunks.append(Chunk(box.offset, box.shape, name, file.tell(), archive.tell()))
            file.write(archive.getbuffer())
    return chunks


def whole_tensors(written: Iterable[tuple[PlannedChunk, Chunk]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for box, chunk in written:
        tensors.setdefault(box.key, StoredTensor(box.full_shape, [])).chunks.append(chunk)
    for key, tensor in tensors.items():
        if not tensor.is_tiled():
            raise ValueError(f"the ranks' pieces of {key} do not make up the whole tensor")
    return tensors


def torch_metadata(
    tensors: Mapping[str, StoredTensor], dtype: torch.dtype, objects: Mapping[str, Chunk] = {}, inside: str = ""
) -> bytes:
    """Returns the content of `.metadata`. `objects` are pickles, and `inside` is the path from it to the shards."""

    def place(chunk: Chunk) -> Any:
        return storage_info(inside + chunk.file, chunk.start, chunk.length)

    entries: dict[str, Any] = {key: BytesStorageMetadata() for key in objects}
    places = {MetadataIndex(key): place(chunk) for key, chunk in objects.items()}
    for key, (shape, chunks) in tensors.items():
        boxes = [ChunkStorageMetadata(torch.Size(chunk.offset), torch.Size(chunk.shape)) for chunk in chunks]
        entries[key] = TensorStorageMetadata(TensorProperties(dtype=dtype), torch.Size(shape), boxes)
        places |= {MetadataIndex(key, chunk.offset, i): place(chunk) for i, chunk in enumerate(chunks)}
    return pickle.dumps(Metadata(entries, storage_data=places, version=DCP_VERSION))
