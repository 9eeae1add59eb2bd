"""Writes the files of `torch.distributed.checkpoint`, which `chunks.py` reads: the shards, and torch's index of them.

`dcp.save` would send the whole job's metadata to every rank, search it for overlaps in quadratic time, take no
checksums, and hide which error it met.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from torch.distributed.checkpoint import BytesStorageMetadata, ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from ...parallel_state.torch_private import storage_info
from .chunks import Chunk, StoredTensor
from .files import writing
from .manifest import FileRecord, checksum

DCP_VERSION = "1.0.0"


class Box(NamedTuple):
    """A box is a part of a tensor that will be stored as one chunk."""

    key: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    full_shape: tuple[int, ...]


def shard_name(number: int) -> str:
    return f"__{number}_0.distcp"


def write_shard(
    path: Path, boxes: Iterable[Box], values_of: Callable[[Box], torch.Tensor], tick: Callable[[], None] = lambda: None
) -> tuple[list[Chunk], FileRecord]:
    """Each box's values need a storage of their own, since `torch.save` writes whole storages."""
    chunks = []
    with writing(path) as file:
        stream = _RecordingStream(file, tick)
        for box in boxes:
            start, values = file.tell(), values_of(box)
            try:
                torch.save(values, stream)  # type: ignore[arg-type]
            finally:
                if stream.error:  # `torch.save` buries a full disk under an error of its own.
                    raise stream.error
            digest = checksum(values.view(torch.uint8).numpy())
            chunks.append(Chunk(box.offset, box.shape, path.name, start, file.tell() - start, digest))
        return chunks, FileRecord(file.tell(), stream.digest.hexdigest())


def whole_tensors(written: Iterable[tuple[Box, Chunk]]) -> dict[str, StoredTensor]:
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


class _RecordingStream(io.IOBase):
    """Takes the file's checksum from the bytes as they pass."""

    def __init__(self, file: BinaryIO, tick: Callable[[], None]) -> None:
        self._file, self.digest, self._tick = file, xxhash.xxh3_64(), tick
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        self._tick()
        self.digest.update(content)
        try:
            return self._file.write(content)
        except OSError as error:
            self.error = self.error or error
            raise
