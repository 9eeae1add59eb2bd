"""Reads and verifies the tensors of formats 1 and 2: `torch.save` archives, with a line of chunks for each tensor."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate

from pydantic import TypeAdapter, ValidationError

from .boxes import Box, Values
from .dcp.chunks import METADATA, Chunk, StoredTensor, locate_values, read_metadata
from .dcp.values import read_values
from .files import CorruptCheckpoint, read_part, reading
from .manifest import INDEX_OF_LINES, ListedFiles, checksum

_MAX_CHUNK_ELEMENTS = 2**26
_CHUNKS = TypeAdapter(list[Chunk])


class ArchivedTensors:
    def __init__(self, files: ListedFiles) -> None:
        self._files, self._path, self._manifest = files, files.path, files.manifest

    def file_sizes(self) -> dict[str, int]:
        """The manifest lists the shards itself."""
        return {}

    def read(self, wanted: Mapping[str, Box]) -> Iterator[Values]:
        for key, box in wanted.items():
            yield from read_values(key, self._tensor(key), box, self._path)

    def check_structure(self) -> None:
        """Ithaca never needs torch's pickle, but whoever opens the folder with torch itself will run it."""
        listed = read_metadata(self._path)
        self._files.verify_file(METADATA)
        for key in listed.keys() | self._manifest.tensors.keys():
            shape, chunks = self._tensor(key) if key in self._manifest.tensors else (None, [])
            if listed.get(key) != (shape, [chunk._replace(checksum="") for chunk in chunks]):
                raise CorruptCheckpoint(f"{self._path / METADATA} disagrees with {INDEX_OF_LINES} about {key[:120]}")

    def verify(self, share: int, shares: int) -> None:
        for key in list(self._manifest.tensors)[share::shares]:
            if not (tensor := self._tensor(key)).is_tiled():
                raise CorruptCheckpoint(f"{self._path / INDEX_OF_LINES} does not hold each element of {key[:120]} once")
            for chunk in tensor.chunks:
                with reading(self._path / chunk.file) as file:
                    locate_values(file, chunk)
        if share == shares - 1:
            self.check_structure()

    def _tensor(self, key: str) -> StoredTensor:
        self._files.tick()
        shape = self._manifest.tensors[key]
        try:
            chunks = _CHUNKS.validate_json(self._line(key))
        except ValidationError:
            chunks = None
        if chunks is None or not all(
            chunk.file in self._manifest.files
            and len(chunk.offset) == len(chunk.shape) == len(shape)
            and 0 < math.prod(chunk.shape) <= _MAX_CHUNK_ELEMENTS
            for chunk in chunks
        ):
            raise CorruptCheckpoint(f"{self._path / INDEX_OF_LINES} has an invalid entry for {key[:120]}")
        return StoredTensor(shape, chunks)

    def _line(self, key: str) -> bytes:
        """The index may have a gigabyte, so a line is read again when it is needed."""
        start, length, expected = self._places.get(key, (0, 0, checksum(b"")))
        if checksum(line := read_part(self._path / INDEX_OF_LINES, start, length).tobytes()) != expected:
            raise CorruptCheckpoint(f"{self._path / INDEX_OF_LINES} does not match its checksum")
        return line

    @cached_property
    def _places(self) -> dict[str, tuple[int, int, str]]:
        """Returns each line's start, length and checksum."""
        lines = self._files.read(INDEX_OF_LINES).splitlines(keepends=True)
        places = zip(accumulate(map(len, lines), initial=0), map(len, lines), map(checksum, lines), strict=False)
        return dict(zip(self._manifest.tensors, places, strict=False))
