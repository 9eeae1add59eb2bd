"""Reads and writes a checkpoint's manifest, and the small files that it lists."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import xxhash
from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from ...parallel_state.errors import Refusal
from ..storage.checkpoints import CONFIG, MANIFEST, MAX_MANIFEST_BYTES, STATE, first_line, is_sealed
from ..storage.locations import Location
from .dcp.chunks import METADATA, FileName, Natural, Shape
from .files import MAX_INDEX_BYTES, CorruptCheckpoint, check_size, create, read_whole, reading

FORMAT = 3
TOKENIZER = "tokenizer"  # This folder holds the tokenizer's files. Format 1 lacks it.
INDEX, INDEX_OF_LINES = "index.gz", "index.jsonl"  # Formats 1 and 2 have the second.
MAX_BYTES = {STATE: 64 * 2**20} | dict.fromkeys([INDEX, INDEX_OF_LINES, METADATA], MAX_INDEX_BYTES)
_MAX_OTHER_BYTES = 2**28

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
    files: dict[FileName | TokenizerFile, FileRecord]  # From format 3 on, the index says which shards there are.
    tensors: dict[str, Shape]
    id: Annotated[str, Field(pattern="^[0-9a-f]{0,32}$")] = ""  # Formats 1 and 2 lack this and the next two.
    stacks: list[Annotated[list[str], Field(min_length=1)]] = []
    chunks: Natural = 0

    @property
    def is_stacked(self) -> bool:
        return self.format >= 3

    def fault(self) -> str | None:
        needed = {STATE, CONFIG, INDEX} if self.is_stacked else {STATE, CONFIG, INDEX_OF_LINES, METADATA}
        if not needed <= self.files.keys():
            return "does not list all of a checkpoint's files"
        if not self.is_stacked:
            room = sum(record.size for record in self.files.values())
            fits = 4 * sum(map(math.prod, self.tensors.values())) <= room
            return None if fits else "lists more values than the files can hold"
        if sorted(key for keys in self.stacks for key in keys) != sorted(self.tensors):
            return "does not have each tensor in one stack"
        if not all(self.tensors.values()) or any(len({self.tensors[key] for key in keys}) > 1 for keys in self.stacks):
            return "has a stack whose tensors are not of one shape"
        return None


def checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def write_manifest(folder: Location, manifest: Manifest) -> None:
    """The save counts from here on. Of two jobs that save the same step, only one can get this far."""
    body = json.dumps(manifest.model_dump(mode="json"), indent=1).removeprefix("{\n").encode()
    if len(content := first_line(body) + body) > MAX_MANIFEST_BYTES:
        raise Refusal(f"{folder / MANIFEST} would have {len(content):,} bytes, more than could be read back")
    create(folder / MANIFEST, content)


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    if not is_sealed(content := read_whole(path, MAX_MANIFEST_BYTES)):
        raise CorruptCheckpoint(f"{path} does not match its checksum")
    fields = parse_object(path, content)
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise Refusal(f"{folder} has format {version}, and this Ithaca reads up to format {FORMAT}; upgrade Ithaca")
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        raise CorruptCheckpoint(f"{path} has an invalid entry, {str(error.errors()[0]['loc'])[:120]}") from None
    if fault := manifest.fault():
        raise CorruptCheckpoint(f"{path} {fault}")
    return manifest


def parse_object(path: Location, content: bytes) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(content), dict):
            return fields
    except (ValueError, RecursionError):
        pass
    raise CorruptCheckpoint(f"{path} is not a JSON object")


def log_name(name: str, save_id: str) -> str:
    stem, _, suffix = name.partition(".")
    return f"{stem}-{save_id}.{suffix}"


def max_bytes(name: str) -> int:
    return MAX_BYTES.get(name, _MAX_OTHER_BYTES)


@dataclass
class ListedFiles:
    """Reads the files that a manifest lists, and checks whatever it returns."""

    path: Location
    manifest: Manifest
    tick: Callable[[], None] = lambda: None  # It tells the watchdog of progress while files are read.

    def read(self, name: str) -> bytes:
        content = read_whole(self.path / name, max_bytes(name))
        if (len(content), checksum(content)) != self.manifest.files[name]:
            raise CorruptCheckpoint(f"{self.path / name} does not match its checksum")
        return content

    def blocks(self, name: str) -> Iterator[bytes]:
        """Yields a file of any size. It raises after the last block if they were not what was saved."""
        digest, saved = xxhash.xxh3_64(), self.manifest.files[name]
        check_size(self.path / name, saved.size)
        with reading(self.path / name) as file:
            while block := file.read(8 * 2**20):
                digest.update(block)
                self.tick()
                yield block
        if digest.hexdigest() != saved.checksum:
            raise CorruptCheckpoint(f"{self.path / name} does not match its checksum")

    def verify_file(self, name: str) -> None:
        for _ in self.blocks(name):
            pass
