"""Writes one checkpoint's files: each rank its shard, and then rank 0 all that describes them."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from ...parallel_state.errors import Failure
from ..config.load import dump_config
from ..config.schema import Config
from .chunks import METADATA, Chunk, StoredTensor
from .files import flush, size_of, write_whole
from .manifest import CONFIG, INDEX, MAX_BYTES, STATE, FileRecord, Manifest, checksum, write_manifest
from .shards import Box, shard_name, torch_metadata, whole_tensors, write_shard
from .team import Team


@dataclass(frozen=True)
class Record:
    """Holds what a checkpoint stores beside its tensors. It is a copy, since the run goes on while it is written."""

    config: dict[str, Any]
    files: dict[str, bytes]  # The keys are paths within the checkpoint.

    @classmethod
    def of(cls, config: Config, state: dict[str, Any], files: Mapping[str, bytes] | None = None) -> "Record":
        texts = {STATE: json.dumps(state).encode(), CONFIG: dump_config(config).encode()}
        return cls(config.model_dump(mode="json"), {**(files or {}), **texts})


@dataclass(frozen=True)
class Snapshot:
    step: int
    tensors: dict[Box, torch.Tensor]
    record: Record


def write_checkpoint(folder: Path, snapshot: Snapshot, team: Team) -> None:
    """Only rank 0 knows all ranks' boxes. Named tuples travel between the ranks as plain ones."""
    offers = team.gather(lambda: list(map(tuple, snapshot.tensors)))
    shares = team.each(lambda: _share_out(offers))
    own = team.scatter(lambda: [list(map(tuple, share)) for share in shares])

    def write_own() -> tuple[list[tuple], dict[str, tuple]]:
        if not own:
            return [], {}
        path = folder / shard_name(team.rank)
        chunks, record = write_shard(path, starmap(Box, own), snapshot.tensors.__getitem__, team.tick)
        return list(map(tuple, chunks)), {path.name: tuple(record)}

    def finish() -> None:
        written, files = [], {}
        for share, (chunks, records) in zip(shares, reports, strict=True):
            written += zip(share, starmap(Chunk, chunks), strict=True)
            files |= {name: FileRecord(*record) for name, record in records.items()}
        _describe(folder, snapshot, whole_tensors(written), files, team)

    reports = team.gather(write_own)
    team.lead(finish)


def _share_out(offers: list[list[tuple]]) -> list[list[Box]]:
    """A box that several ranks hold goes to the one that has the least to write so far."""
    holders = defaultdict(list)
    for rank, offer in enumerate(offers):
        for box in starmap(Box, offer):
            holders[box].append(rank)
    shares, elements = [[] for _ in offers], [0] * len(offers)
    for box, ranks in holders.items():
        rank = min(ranks, key=elements.__getitem__)
        shares[rank].append(box)
        elements[rank] += math.prod(box.shape)
    return shares


def _describe(
    folder: Path, snapshot: Snapshot, tensors: dict[str, StoredTensor], files: dict[str, FileRecord], team: Team
) -> None:
    index = "".join(json.dumps(tensor.chunks, separators=(",", ":")) + "\n" for tensor in tensors.values())
    indexes = {INDEX: index.encode(), METADATA: torch_metadata(tensors, torch.float32)}
    for name, content in (snapshot.record.files | indexes).items():
        team.tick()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, content)
        files[name] = FileRecord(len(content), checksum(content))
    for inner in {parent for name in snapshot.record.files for parent in Path(name).parents[:-1]}:
        flush(folder / inner)  # The checkpoint's own folder is flushed when it is published.
    for name, record in files.items():  # An older checkpoint will be removed on the strength of this one.
        with (folder / name).open("rb") as file:
            if (size := size_of(file)) != record.size:
                raise Failure(f"{folder / name} has {size:,} of the {record.size:,} bytes written; check the disk")
        if size > MAX_BYTES.get(name, size):
            raise Failure(f"{folder / name} has {size:,} bytes, over the {MAX_BYTES[name]:,} that could be read back")
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    now = datetime.now(UTC).replace(microsecond=0)
    manifest = Manifest(
        step=snapshot.step, saved_at=now, ranks=team.size, config=snapshot.record.config, files=files, tensors=shapes
    )
    write_manifest(folder, manifest)
