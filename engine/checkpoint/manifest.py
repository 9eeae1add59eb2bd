"""Reads what a checkpoint folder holds besides the shards, and checks that the folder is whole."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

import xxhash
from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError

from ...parallel_state.errors import Refusal
from ..config.stored import CONFIG, MANIFEST, MAX_MANIFEST_BYTES, step_of
from .chunks import METADATA, Chunk, FileName, Natural, Shape, StoredTensor, locate_values, read_metadata
from .files import MAX_INDEX_BYTES, CorruptCheckpoint, read_whole, reading, size_of, write_whole

FORMAT = 2
TOKENIZER = "tokenizer"  # This folder holds the tokenizer's files. Format 1 lacks it.
INDEX, STATE = "index.jsonl", "state.json"
MAX_BYTES = {MANIFEST: MAX_MANIFEST_BYTES, STATE: 64 * 2**20, INDEX: MAX_INDEX_BYTES, METADATA: MAX_INDEX_BYTES}
_MAX_CHUNK_ELEMENTS = 2**26
_MAX_TOKENIZER_BYTES = 2**28
_CHUNKS = TypeAdapter(list[Chunk])

TokenizerFile = Annotated[str, Field(pattern=rf"^{TOKENIZER}(/[^./\x00][^/\x00]{{0,254}}){{1,2}}$")]  # It bars `..`.


class FileRecord(NamedTuple):
    size: Natural
    checksum: str


class Manifest(BaseModel):
    format: int = FORMAT
    step: Natural
    saved_at: AwareDatetime
    ranks: Natural
    config: dict[str, Any]
    files: dict[FileName | TokenizerFile, FileRecord]
    tensors: dict[str, Shape]  # They are in the order of the index's lines.


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _first_line(body: bytes) -> bytes:
    """This line holds the manifest's checksum. Every format keeps it, so that a newer one never looks corrupt."""
    return f'{{"checksum": "{checksum(body)}",\n'.encode()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    body = json.dumps(manifest.model_dump(mode="json"), indent=1).removeprefix("{\n").encode()
    write_whole(folder / MANIFEST, _first_line(body) + body)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    content = read_whole(path, MAX_BYTES[MANIFEST])
    body = content.partition(b"\n")[2]
    if content != _first_line(body) + body:
        raise CorruptCheckpoint(f"{path} does not match its checksum")
    fields = _parse_object(path, content)
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise Refusal(f"{folder} has format {version}, and this Ithaca reads up to format {FORMAT}; upgrade Ithaca")
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        raise CorruptCheckpoint(f"{path} has an invalid entry, {str(error.errors()[0]['loc'])[:120]}") from None
    room = sum(record.size for record in manifest.files.values())
    if not {METADATA, INDEX, STATE, CONFIG} <= manifest.files.keys():
        raise CorruptCheckpoint(f"{path} does not list all of a checkpoint's files")
    if 4 * sum(map(math.prod, manifest.tensors.values())) > room:
        raise CorruptCheckpoint(f"{path} lists more values than the files can hold")
    return manifest


def _parse_object(path: Path, content: bytes) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(content), dict):
            return fields
    except (ValueError, RecursionError):
        pass
    raise CorruptCheckpoint(f"{path} is not a JSON object")


@dataclass
class Contents:
    """Reads a checkpoint folder through its manifest, and checks whatever it returns."""

    path: Path
    manifest: Manifest
    tick: Callable[[], None] = lambda: None  # It tells the watchdog of progress while files are read.
    holds_index: bool = True  # If not, each line is read when it is needed, which thousands of ranks must not do.

    @classmethod
    def of(cls, path: Path, tick: Callable[[], None] = lambda: None) -> "Contents":
        return cls(path, read_manifest(path), tick)

    @classmethod
    def in_run(cls, path: Path, tick: Callable[[], None] = lambda: None) -> "Contents":
        """A run orders its checkpoints by their names, so those must be true."""
        if (contents := cls.of(path, tick)).manifest.step != step_of(path):
            raise CorruptCheckpoint(f"{path} holds step {contents.manifest.step}, which is not what its name says")
        return contents

    def state(self) -> dict[str, Any]:
        return _parse_object(self.path / STATE, self._read(STATE))

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the tokenizer's files, by their paths within its folder."""
        names = [name for name in self.manifest.files if name.startswith(f"{TOKENIZER}/")]
        return {name.removeprefix(f"{TOKENIZER}/"): self._read(name) for name in names}

    def tensor(self, key: str) -> StoredTensor:
        self.tick()
        shape = self.manifest.tensors[key]
        try:
            chunks = _CHUNKS.validate_json(self._index_line(key))
        except ValidationError:
            chunks = None
        if chunks is None or not all(
            chunk.file in self.manifest.files
            and len(chunk.offset) == len(chunk.shape) == len(shape)
            and 0 < math.prod(chunk.shape) <= _MAX_CHUNK_ELEMENTS
            for chunk in chunks
        ):
            raise CorruptCheckpoint(f"{self.path / INDEX} has an invalid entry for {key[:120]}")
        return StoredTensor(shape, chunks)

    def check_sizes(self) -> None:
        """Finds missing and truncated files without reading them."""
        for name in self.manifest.files:
            with reading(self.path / name) as file:
                self._check_size(name, file)

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Reads and checks every byte. Ranks divide that work by each taking one of several `shares`."""
        files = sorted(self.manifest.files, key=lambda name: -self.manifest.files[name].size)
        checks: list[Callable[[], Any]] = [partial(self._check_file, name) for name in files]
        checks += [self.state, *(partial(self._check_tensor, key) for key in self.manifest.tensors)]
        for check in [*checks, self.check_metadata][share::shares]:
            check()

    def check_metadata(self) -> None:
        """Ithaca never needs torch's pickle, but whoever opens the folder with torch itself will run it."""
        listed = read_metadata(self.path)
        self._check_file(METADATA)
        for key in listed.keys() | self.manifest.tensors.keys():
            shape, chunks = self.tensor(key) if key in self.manifest.tensors else (None, [])
            if listed.get(key) != (shape, [chunk._replace(checksum="") for chunk in chunks]):
                raise CorruptCheckpoint(f"{self.path / METADATA} disagrees with {INDEX} about {key[:120]}")

    @cached_property
    def _index(self) -> dict[str, bytes]:
        # A large job has millions of chunks, so a line is parsed only while it is needed.
        return dict(zip(self.manifest.tensors, self._read(INDEX).splitlines(keepends=True), strict=False))

    @cached_property
    def _places(self) -> dict[str, tuple[int, int, str]]:
        """Returns each line's start, length and checksum."""
        lines = self._read(INDEX).splitlines(keepends=True)
        places = zip(accumulate(map(len, lines), initial=0), map(len, lines), map(checksum, lines), strict=False)
        return dict(zip(self.manifest.tensors, places, strict=False))

    def _index_line(self, key: str) -> bytes:
        if self.holds_index:
            return self._index.get(key, b"")
        start, length, expected = self._places.get(key, (0, 0, checksum(b"")))
        with reading(self.path / INDEX) as file:
            file.seek(start)
            if checksum(line := file.read(length)) != expected:
                raise CorruptCheckpoint(f"{self.path / INDEX} does not match its checksum")
        return line

    def _read(self, name: str) -> bytes:
        content = read_whole(self.path / name, MAX_BYTES.get(name, _MAX_TOKENIZER_BYTES))
        if (len(content), checksum(content)) != self.manifest.files[name]:
            raise CorruptCheckpoint(f"{self.path / name} does not match its checksum")
        return content

    def _check_size(self, name: str, file: BinaryIO) -> None:
        if (size := size_of(file)) != (saved := self.manifest.files[name].size):
            raise CorruptCheckpoint(f"{self.path / name} has {size:,} bytes, but was saved with {saved:,}")

    def _check_file(self, name: str) -> None:
        digest = xxhash.xxh3_64()
        with reading(self.path / name) as file:
            self._check_size(name, file)
            while block := file.read(4 * 2**20):
                digest.update(block)
                self.tick()
        if digest.hexdigest() != self.manifest.files[name].checksum:
            raise CorruptCheckpoint(f"{self.path / name} does not match its checksum")

    def _check_tensor(self, key: str) -> None:
        tensor = self.tensor(key)
        if not tensor.is_tiled():
            raise CorruptCheckpoint(f"{self.path / INDEX} does not hold each element of {key[:120]} once")
        for chunk in tensor.chunks:
            with reading(self.path / chunk.file) as file:
                locate_values(file, chunk)
