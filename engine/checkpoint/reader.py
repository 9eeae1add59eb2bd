"""Finds a good checkpoint, and fills any boxes of its tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.pieces import Piece
from ..job.report import say
from .chunks import CHUNK_BYTES, Chunk, StoredTensor, locate_values, row_blocks
from .files import CorruptCheckpoint, reading
from .folder import find_checkpoints
from .manifest import Contents, checksum
from .team import Team


class Checkpoint:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.path: Path = contents.path
        self.step: int = contents.manifest.step
        self.state: dict[str, Any] = contents.state()
        self.config: dict[str, Any] = contents.manifest.config
        self.shapes: dict[str, tuple[int, ...]] = contents.manifest.tensors

    def without_index(self) -> "Checkpoint":
        """Returns one that does not hold its index in memory, for a reader that has many open."""
        return Checkpoint(replace(self._contents, holds_index=False))

    def tokenizer_files(self) -> dict[str, bytes]:
        return self._contents.tokenizer_files()

    def load(self, pieces: dict[str, Piece]) -> None:
        """Fills any boxes of the tensors in place, and checks each value that it reads. It needs no other rank."""
        for key, piece in pieces.items():
            if (shape := self.shapes.get(key)) != piece.full_shape:
                found = f"has no tensor {key}" if shape is None else f"has {key} with shape {list(shape)}"
                raise Refusal(
                    f"{self.path} {found}, but the model needs {list(piece.full_shape)}; "
                    "use the `model` section of its config.yaml"
                )
        try:
            for key, piece in pieces.items():
                fill(piece, self._contents.tensor(key), self.path)
        except CorruptCheckpoint as error:
            raise CorruptCheckpoint(
                f"{error}; `ithaca checkpoints RUN_DIR --verify` shows which checkpoints are good"
            ) from None


def open_checkpoint(path: str | Path, note: Callable[[str], None] | None = None) -> Checkpoint:
    """Opens a checkpoint folder, or the newest good checkpoint of a run. `note` is told of any that are corrupt."""
    return open_together(Path(path), Team(), note or say)


def glance_at(path: str | Path, check_sizes: bool = False) -> Checkpoint:
    """Opens the newest checkpoint whose config and state are whole, without reading any shard."""
    *older, newest = find_checkpoints(Path(path))
    while True:
        try:
            contents = Contents.of(newest)
            if check_sizes:
                contents.check_sizes()
            return Checkpoint(contents)
        except CorruptCheckpoint:
            if not older:
                raise
            newest = older.pop()


def open_together(path: Path, team: Team, note: Callable[[str], None]) -> Checkpoint:
    paths = team.lead(lambda: find_checkpoints(path))
    if paths == [path.expanduser()]:  # There is nothing to choose, and `load` checks what it reads.
        contents = team.each(lambda: Contents.of(paths[0], team.tick))
        team.lead(lambda: (contents.check_sizes(), contents.check_metadata()))
        return team.each(lambda: Checkpoint(contents))
    checkpoint, corrupt = newest_good(paths, team)
    for error in corrupt.values():
        note(f"{error}; using {checkpoint.path} instead")
    return checkpoint


def verified(path: Path, team: Team) -> Checkpoint:
    def check() -> Checkpoint:
        contents = Contents.in_run(path, team.tick)
        contents.verify(team.rank, team.size)
        return Checkpoint(contents)

    return team.each(check)


def newest_good(paths: list[Path], team: Team) -> tuple[Checkpoint, dict[Path, CorruptCheckpoint]]:
    """Returns the last good checkpoint of `paths`, and what is wrong with each one after it."""
    corrupt: dict[Path, CorruptCheckpoint] = {}
    for path in reversed(paths):
        try:
            return verified(path, team), corrupt
        except CorruptCheckpoint as error:
            corrupt[path] = error
    raise Refusal(
        f"no checkpoint in {paths[0].parent} is good: {'; '.join(map(str, corrupt.values()))}. "
        "Restore one from a backup, or choose another run.dir to start afresh"
    )


@torch.no_grad()
def fill(piece: Piece, tensor: StoredTensor, folder: Path) -> None:
    filled, wanted, buffer = 0, piece.ranges, np.empty(CHUNK_BYTES, np.uint8)
    for chunk in tensor.chunks:
        if not _overlap(wanted, chunk.offset, chunk.shape):
            continue
        with reading(folder / chunk.file) as file:
            for offset, values in _read_blocks(file, chunk, wanted, buffer):
                common = _overlap(wanted, offset, values.shape)
                target = piece.data[_slices(common, piece.offset)]
                filled += target.copy_(values[_slices(common, offset)]).numel()
    if filled != piece.data.numel():
        raise CorruptCheckpoint(f"{folder} lacks a part of a tensor of shape {list(tensor.shape)}")


def _read_blocks(
    file: BinaryIO, chunk: Chunk, wanted: tuple[range, ...], buffer: np.ndarray
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Yields offsets and values. A chunk with a checksum is small, and is read whole. Others may be of any size."""
    start, dtype_name = locate_values(file, chunk)
    dtype: torch.dtype = getattr(torch, dtype_name)
    axis = next((axis for axis, size in enumerate(chunk.shape) if size > 1), 0)
    row_bytes = math.prod(chunk.shape[axis + 1 :]) * dtype.itemsize
    if chunk.checksum:
        blocks = [range(chunk.offset[axis], chunk.offset[axis] + chunk.shape[axis])]
    else:
        blocks = row_blocks(_overlap(wanted, chunk.offset, chunk.shape)[axis], row_bytes)
    for rows in blocks:
        offset, shape = list(chunk.offset), list(chunk.shape)
        offset[axis], shape[axis] = rows.start, len(rows)
        size = len(rows) * row_bytes
        raw = buffer[:size] if size <= len(buffer) else np.empty(size, np.uint8)
        file.seek(start + (rows.start - chunk.offset[axis]) * row_bytes)
        if file.readinto(raw) != len(raw):  # type: ignore[attr-defined]
            raise Failure(f"{file.name} changed while it was read; try again")
        if chunk.checksum and checksum(raw) != chunk.checksum:
            raise CorruptCheckpoint(f"{file.name} does not match its checksum, in the tensor at byte {chunk.start:,}")
        yield offset, torch.from_numpy(raw).view(dtype).view(shape)


def _overlap(wanted: tuple[range, ...], offset: Any, shape: Any) -> list[range]:
    """Returns the intersection of the two boxes, or an empty list if they do not meet."""
    spans = zip(wanted, offset, shape, strict=True)
    common = [range(max(span.start, start), min(span.stop, start + size)) for span, start, size in spans]
    return common if all(common) else []


def _slices(box: list[range], offset: Any) -> tuple[slice, ...]:
    return tuple(slice(span.start - start, span.stop - start) for span, start in zip(box, offset, strict=True))
