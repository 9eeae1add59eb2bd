"""Writes one checkpoint's files: each rank its shard, and then rank 0 all that describes them, the manifest last."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import xxhash

from ...parallel_state.errors import Failure
from ..config.dump import dump_config
from ..config.schema import Config
from ..job.team import Team
from ..storage.checkpoints import CONFIG, STATE
from ..storage.locations import Location
from .contents import check_sizes
from .files import CorruptCheckpoint, create, flush, writing
from .index import Index
from .manifest import INDEX, FileRecord, Manifest, checksum, log_name, max_bytes, write_manifest
from .shard_files import ShardFile


@dataclass(frozen=True)
class Record:
    """Holds what a checkpoint stores beside its tensors. It is a copy, since the run goes on while it is written."""

    config: dict[str, Any]
    files: dict[str, bytes]  # The keys are paths within the checkpoint.
    logs: dict[Path, int] = field(default_factory=dict)  # These files only grow. So many bytes of each are stored.

    @classmethod
    def of(
        cls,
        config: Config,
        state: dict[str, Any],
        files: Mapping[str, bytes] | None = None,
        logs: Mapping[Path, int] | None = None,
    ) -> "Record":
        texts = {STATE: json.dumps(state).encode(), CONFIG: dump_config(config).encode()}
        return cls(config.model_dump(mode="json"), {**(files or {}), **texts}, dict(logs or {}))


@dataclass(frozen=True)
class Snapshot:
    step: int
    values: np.ndarray  # They are this rank's shard.
    index: Index | None  # Only rank 0 has it.
    record: Record


def write_checkpoint(folder: Location, snapshot: Snapshot, team: Team, check_lock: Callable[[], None]) -> None:
    save_id, values = team.lead(lambda: secrets.token_hex(6)), snapshot.values
    shard = ShardFile.of(folder, save_id, team.rank, len(values))
    team.each(lambda: shard.write(values, team.tick) if len(values) else None)
    team.lead(lambda: describe(folder, save_id, snapshot, team.size, team.tick, check_lock))


def describe(
    folder: Location,
    save_id: str,
    snapshot: Snapshot,
    ranks: int,
    tick: Callable[[], None],
    check_lock: Callable[[], None],
) -> None:
    """It replaces no file, so a job that has lost the lock unawares cannot spoil its successor's checkpoint."""
    index, record = snapshot.index, snapshot.record
    assert index is not None
    check_lock()
    contents = record.files | {INDEX: index.encoded}
    files = {name: _write_file(folder, name, content) for name, content in contents.items()}
    for path, size in record.logs.items():
        name = log_name(path.name, save_id)
        files[name] = _copy_log(path, size, folder / name, tick)
    shards = [ShardFile.of(folder, save_id, *each) for each in index.shard_bytes.items()]
    sizes = {name: file.size for name, file in files.items()} | {shard.path.name: shard.size for shard in shards}
    try:
        check_sizes(folder, sizes)  # An older checkpoint will be removed on the strength of this one.
    except CorruptCheckpoint as error:
        raise Failure(f"{error}; check the storage, and that all nodes share it") from None
    for inner in {str(parent) for name in files for parent in PurePosixPath(name).parents}:
        flush(folder / inner)
    manifest = Manifest(
        step=snapshot.step,
        saved_at=datetime.now(UTC).replace(microsecond=0),
        ranks=ranks,
        config=record.config,
        files=files,
        tensors={key: stack.shape for stack in index.stacks for key in stack.keys},
        id=save_id,
        stacks=[list(stack.keys) for stack in index.stacks],
        chunks=len(index),
    )
    check_lock()
    write_manifest(folder, manifest)


def _write_file(folder: Location, name: str, content: bytes) -> FileRecord:
    if len(content) > max_bytes(name):
        raise Failure(
            f"{folder / name} has {len(content):,} bytes, over the {max_bytes(name):,} that could be read back"
        )
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    create(folder / name, content)
    return FileRecord(len(content), checksum(content))


def _copy_log(path: Path, size: int, target: Location, tick: Callable[[], None]) -> FileRecord:
    digest = xxhash.xxh3_64()
    with writing(target) as copy:
        for block in _blocks_of(path, size):
            digest.update(block)
            copy.write(block)
            tick()
        return FileRecord(copy.tell(), digest.hexdigest())


def _blocks_of(log: Path, size: int) -> Iterator[bytes]:
    with suppress(OSError), log.open("rb") as file:  # A log that cannot be read is no reason to lose a save.
        while block := file.read(min(2**23, size - file.tell())):
            yield block
