"""Finds where each chunk of a tensor lies in the files of `torch.distributed.checkpoint`, without unpickling them."""

import io
import math
import re
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, BinaryIO, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from ...storage.locations import Location
from ..boxes import is_tiling
from ..files import MAX_INDEX_BYTES, CorruptCheckpoint, read_whole, reading, size_of
from .pickles import read_pickle

METADATA = ".metadata"
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_DTYPES = {"FloatStorage": "float32", "BFloat16Storage": "bfloat16", "HalfStorage": "float16"}

Natural = Annotated[int, Field(ge=0, lt=2**62)]
Shape = Annotated[tuple[Natural, ...], Field(max_length=8)]
FileName = Annotated[str, Field(pattern=r"^\.?[A-Za-z0-9_][A-Za-z0-9_.-]{0,100}$")]  # It cannot leave its folder.


class Chunk(NamedTuple):
    """A chunk is a box of a tensor, stored as one `torch.save` archive at `start` in `file`."""

    offset: Shape
    shape: Shape
    file: FileName
    start: Natural
    length: Natural
    checksum: str = ""  # It covers the values, and not the archive around them.


class StoredTensor(NamedTuple):
    shape: Shape
    chunks: list[Chunk]

    def is_tiled(self) -> bool:
        """Tells whether the chunks hold each element exactly once."""
        if not all(len(chunk.offset) == len(chunk.shape) == len(self.shape) for chunk in self.chunks):
            return False
        boxes = np.array([chunk[:2] for chunk in self.chunks], np.int64).reshape(len(self.chunks), 2, len(self.shape))
        return is_tiling(boxes[:, 0], boxes[:, 1], self.shape)


_STORED_TENSOR = TypeAdapter(StoredTensor)


def read_metadata(folder: Location, keys: str = ".*") -> dict[str, StoredTensor]:
    """Returns the tensors whose keys match the pattern, as the folder's `.metadata` describes them."""
    with _metadata(folder) as metadata:
        places = {
            (index.state["fqn"], _size(index.state["offset"])): place.state
            for index, place in metadata["storage_data"].items()
            if isinstance(index.state["fqn"], str) and index.state.get("offset") is not None
        }
        return {
            key: _stored_tensor(key, tensor.state, places)
            for key, tensor in metadata["state_dict_metadata"].items()
            if tensor.name == "TensorStorageMetadata" and re.fullmatch(keys, key)
        }


def find_object(folder: Location, key: str) -> Chunk | None:
    """Returns the chunk that holds a pickled object, if the folder has one of that key."""
    with _metadata(folder) as metadata:
        for index, place in metadata["storage_data"].items():
            if index.state["fqn"] == key:
                where = place.state["relative_path"], place.state["offset"], place.state["length"]
                return TypeAdapter(Chunk).validate_python(((), (), *where))
    return None


def read_object(path: Location, chunk: Chunk | None = None) -> Any:
    """Reads what `torch.save` wrote into a file or a chunk of it, with a `Stub` for each instance of a class."""
    with reading(path) as file:
        start, length = (chunk.start, chunk.length) if chunk else (0, size_of(file))
        try:
            window = _Window(file, start, min(length, size_of(file)))
            size = _seek_record(window, _records(window)["data.pkl"])
            file.seek(start + window.tell())
            return read_pickle(file.read(min(size, MAX_INDEX_BYTES)), any_class=True)
        except (ValueError, LookupError, NotImplementedError, zipfile.BadZipFile, struct.error) as error:
            raise CorruptCheckpoint(f"{path} is corrupt ({str(error)[:300]}); copy it again") from None


@contextmanager
def _metadata(folder: Location) -> Iterator[dict[str, Any]]:
    """Yields the parsed `.metadata`. Whatever the caller finds amiss in it is reported as corruption."""
    path = folder / METADATA
    content = read_whole(path, MAX_INDEX_BYTES)
    try:
        yield read_pickle(content).state
    except ValidationError:
        raise CorruptCheckpoint(f"{path} names a file outside its folder, or an impossible size") from None
    except ValueError as error:
        raise CorruptCheckpoint(f"{path} is corrupt or hostile: {str(error)[:300]}") from None
    except (LookupError, TypeError, AttributeError):
        raise CorruptCheckpoint(f"{path} is not the metadata of a checkpoint") from None


def _stored_tensor(key: str, tensor: dict[str, Any], places: dict[Any, Any]) -> StoredTensor:
    chunks = []
    for chunk in tensor["chunks"]:
        offset = _size(chunk.state["offsets"])
        place = places.pop((key, offset))  # Each is used once, so a short pickle cannot describe endless chunks.
        chunks.append((offset, _size(chunk.state["sizes"]), place["relative_path"], place["offset"], place["length"]))
    return _STORED_TENSOR.validate_python((_size(tensor["size"]), chunks))


def _size(size: Any) -> tuple[int, ...]:
    values = size if isinstance(size, tuple | list) else size.args[0]
    if len(values) > 16 or not all(isinstance(value, int) for value in values):
        raise TypeError("not a size")
    return tuple(values)


def locate_values(file: BinaryIO, chunk: Chunk) -> tuple[int, str]:
    """Returns where in the file the chunk's values begin, and the name of their dtype."""
    try:
        if chunk.start + chunk.length > size_of(file):
            raise ValueError("the file ends too soon")
        window = _Window(file, chunk.start, chunk.length)
        records = _records(window)
        pickle_bytes = _seek_record(window, records["data.pkl"])
        storage, skipped, shape, strides = read_pickle(window.read(min(pickle_bytes, 4096))).args[:4]
        item_bytes = ITEM_BYTES[dtype := _DTYPES[storage.args[1].name]]
        if _size(shape) != chunk.shape or not _is_contiguous(chunk.shape, _size(strides)):
            raise ValueError("its shape is not the listed one")
        if not isinstance(storage.args[2], str) or not isinstance(skipped, int) or skipped < 0:
            raise ValueError("it is not a plain tensor")
        if _seek_record(window, records[f"data/{storage.args[2]}"]) < (skipped + math.prod(shape)) * item_bytes:
            raise ValueError("it has too few values")
        return chunk.start + window.tell() + skipped * item_bytes, dtype
    except (ValueError, zipfile.BadZipFile) as error:
        cause = str(error)[:300]
    except (LookupError, TypeError, AttributeError, NotImplementedError, struct.error):
        cause = "it is not a plain tensor of fp32, bf16 or fp16"
    raise CorruptCheckpoint(f"{file.name} has a corrupt or hostile tensor at byte {chunk.start:,}: {cause}")


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _records(window: "_Window") -> dict[str, zipfile.ZipInfo]:
    with zipfile.ZipFile(window) as archive:
        return {record.filename.partition("/")[2]: record for record in archive.infolist()}


def _seek_record(window: "_Window", record: zipfile.ZipInfo) -> int:
    """Moves to the record's first byte, and returns its size."""
    window.seek(record.header_offset + 26)  # A local header has the lengths of its name and its padding here.
    first = window.seek(sum(struct.unpack("<HH", window.read(4))), io.SEEK_CUR)
    if record.compress_type != zipfile.ZIP_STORED or first + record.file_size > window.length:
        raise ValueError("it is compressed or cut short")
    return record.file_size


class _Window(io.RawIOBase):
    """Presents a part of a file as a file. Only an archive's headers are read through it, and those are short."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self.file, self.start, self.length, self.position = file, start, length, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = min(max(0, offset + (0, self.position, self.length)[whence]), self.length)
        return self.position

    def read(self, size: int | None = -1) -> bytes:
        left = self.length - self.position
        self.file.seek(self.start + self.position)
        content = self.file.read(min(left if size is None or size < 0 else size, left, 2**17))
        self.position += len(content)
        return content
