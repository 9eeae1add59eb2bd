"""Writes one checkpoint's files, through the planner and writer of `torch.distributed.checkpoint`.

`dcp.save` would drive them too, but it sends the whole job's metadata to every rank, and hides which error it was.
"""

import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import starmap
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultSavePlanner, FileSystemWriter, Metadata
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ...parallel_state.errors import Failure
from ...parallel_state.torch_private import storage_info, without_copies
from ..config.load import dump_config
from ..config.schema import Config
from .chunks import Chunk, StoredTensor
from .files import flush, size_of, write_whole, writing
from .manifest import CONFIG, INDEX, MAX_BYTES, STATE, FileRecord, Manifest, checksum, write_manifest
from .staging import Box
from .team import Team


@dataclass(frozen=True)
class Record:
    """What a checkpoint stores beside its tensors. It is a copy, since the run goes on while it is written."""

    config: dict[str, Any]
    files: dict[str, bytes]  # by relative name

    @classmethod
    def of(cls, config: Config, state: dict[str, Any], files: Mapping[str, bytes] | None = None) -> "Record":
        texts = {STATE: json.dumps(state).encode(), CONFIG: dump_config(config).encode()}
        return cls(config.model_dump(mode="json"), {**(files or {}), **texts})


@dataclass(frozen=True)
class Snapshot:
    step: int
    tensors: dict[Box, torch.Tensor]
    record: Record


class PartPlanner(DefaultSavePlanner):
    def __init__(self, resolve: Callable[[MetadataIndex], torch.Tensor | io.BytesIO]) -> None:
        super().__init__(flatten_state_dict=False)
        self._resolve = resolve

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Without torch's search for overlaps, which is quadratic in the ranks. `is_tiled` does that job."""
        return create_default_global_save_plan(without_copies(all_plans))

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        return self._resolve(write_item.index)


def write_items(boxes: Iterable[Box], dtype: torch.dtype) -> list[WriteItem]:
    properties, items = TensorProperties(dtype=dtype), []
    for box in boxes:
        chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
        data = TensorWriteData(chunk=chunk, properties=properties, size=torch.Size(box.full_shape))
        items.append(WriteItem(MetadataIndex(box.key, box.offset), WriteItemType.SHARD, tensor_data=data))
    return items


class ShardWriter(FileSystemWriter):
    """Flushes each file, and records its checksum from the bytes as they pass."""

    def __init__(self, folder: Path, tick: Callable[[], None] = lambda: None) -> None:
        # Copying ahead would open a CUDA context on device 0 from the writer's thread.
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self.fs = files = _RecordingFileSystem(tick)
        self.records = files.records

    def storage_meta(self) -> None:
        """Torch would pickle the folder's path, in a form that depends on Python's version."""


def write_checkpoint(folder: Path, snapshot: Snapshot, team: Team) -> None:
    """Only rank 0 holds torch's plan. The ranks name their boxes to each other by key and offset."""
    boxes = {(box.key, box.offset): box for box in snapshot.tensors}
    tensors = {MetadataIndex(box.key, box.offset): tensor for box, tensor in snapshot.tensors.items()}
    planner, writer = PartPlanner(tensors.__getitem__), ShardWriter(folder, team.tick)
    offers = team.gather(lambda: [(box.key, box.offset, box.shape, box.full_shape) for box in boxes.values()])
    plans: list[SavePlan] = []
    metadata = Metadata({})

    def assign() -> list[list[tuple[str, tuple[int, ...]]]]:
        nonlocal plans, metadata
        offered = [SavePlan(write_items(starmap(Box, offer), torch.float32)) for offer in offers]
        plans, metadata = planner.create_global_plan(offered)
        return [[(item.index.fqn, tuple(item.index.offset or ())) for item in plan.items] for plan in plans]

    def write_own() -> tuple[list[tuple[str, int, int, str]], dict[str, tuple[int, str]]]:
        """Each assigned box's file, start, length and checksum; and each file's size and checksum."""
        items = write_items(map(boxes.__getitem__, assigned), torch.float32)
        plan = writer.prepare_global_plan([SavePlan(items)] * team.size)[team.rank]  # names the file after the rank
        results = writer.write_data(plan, planner).wait() if items else []
        places = {result.index: result.storage_data for result in results}
        chunks = [
            (place.relative_path, place.offset, place.length, checksum(tensors[item.index].numpy()))
            for item in items
            for place in [places[item.index]]
        ]
        return chunks, {name: (record.size, record.checksum) for name, record in writer.records.items()}

    def finish() -> None:
        places, checksums, files = {}, {}, {}
        for plan, (chunks, records) in zip(plans, reports, strict=True):
            files |= {name: FileRecord(*record) for name, record in records.items()}
            for item, (file, start, length, digest) in zip(plan.items, chunks, strict=True):
                places[item.index], checksums[item.index] = storage_info(file, start, length), digest
        writer.finish(metadata, [[WriteResult(index, place.length, place) for index, place in places.items()]])
        _describe(folder, snapshot, _stored_tensors(metadata, places, checksums), writer.records | files, team.size)

    assigned = team.scatter(assign)
    reports = team.gather(write_own)
    team.lead(finish)


def _stored_tensors(
    metadata: Metadata, places: dict[MetadataIndex, Any], checksums: dict[MetadataIndex, str]
) -> dict[str, StoredTensor]:
    tensors = {}
    for key, tensor in metadata.state_dict_metadata.items():
        assert isinstance(tensor, TensorStorageMetadata)
        tensors[key] = stored = StoredTensor(tuple(tensor.size), [])
        for chunk in tensor.chunks:
            index = MetadataIndex(key, chunk.offsets)
            place = places[index]
            where = (place.relative_path, place.offset, place.length)
            stored.chunks.append(Chunk(tuple(chunk.offsets), tuple(chunk.sizes), *where, checksums[index]))
        if not stored.is_tiled():
            raise ValueError(f"the ranks' pieces of {key} do not make up the whole tensor")
    return tensors


def _describe(
    folder: Path, snapshot: Snapshot, tensors: dict[str, StoredTensor], files: dict[str, FileRecord], ranks: int
) -> None:
    index = "".join(json.dumps(tensor.chunks, separators=(",", ":")) + "\n" for tensor in tensors.values())
    for name, content in (snapshot.record.files | {INDEX: index.encode()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, content)
        files[name] = FileRecord(len(content), checksum(content))
    for inner in {parent for name in snapshot.record.files for parent in Path(name).parents[:-1]}:
        flush(folder / inner)  # the checkpoint's own folder is flushed when it is published
    for name, record in files.items():  # an older checkpoint is about to go, on the strength of this one
        with (folder / name).open("rb") as file:
            if (size := size_of(file)) != record.size:
                raise Failure(f"{folder / name} has {size:,} of the {record.size:,} bytes written; check the disk")
        if size > MAX_BYTES.get(name, size):
            raise Failure(f"{folder / name} has {size:,} bytes, over the {MAX_BYTES[name]:,} that could be read back")
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    now = datetime.now(UTC).replace(microsecond=0)
    manifest = Manifest(
        step=snapshot.step, saved_at=now, ranks=ranks, config=snapshot.record.config, files=files, tensors=shapes
    )
    write_manifest(folder, manifest)


class _RecordingFileSystem(FileSystem):
    def __init__(self, tick: Callable[[], None]) -> None:
        self.records: dict[str, FileRecord] = {}
        self._tick = tick

    @contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Iterator[io.IOBase]:  # type: ignore[override]
        with writing(Path(path)) as file:
            stream = _RecordingStream(file, self._tick)
            try:
                yield stream
            finally:
                if stream.error:  # `torch.save` buries a full disk under an error of its own
                    raise stream.error
            self.records[Path(path).name] = FileRecord(file.tell(), stream.digest.hexdigest())

    def rename(self, path: str | os.PathLike, new_path: str | os.PathLike) -> None:
        super().rename(path, new_path)
        self.records[Path(new_path).name] = self.records.pop(Path(path).name)


class _RecordingStream(io.IOBase):
    def __init__(self, file: BinaryIO, tick: Callable[[], None]) -> None:
        self.file, self.digest, self._tick = file, xxhash.xxh3_64(), tick
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        self._tick()
        self.digest.update(content)
        try:
            return self.file.write(content)
        except OSError as error:
            self.error = self.error or error
            raise

    def tell(self) -> int:
        return self.file.tell()
