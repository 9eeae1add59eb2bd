"""Finds a good checkpoint, and fills any boxes of its tensors."""

from collections.abc import Callable
from typing import Any

from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..job.report import say
from ..job.team import Team
from ..storage.locations import Location, locate
from .blocks import fill
from .contents import Contents
from .files import CorruptCheckpoint
from .folder import find_checkpoints


class Checkpoint:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.path: Location = contents.path
        self.step: int = contents.manifest.step
        self.state: dict[str, Any] = contents.state()
        self.config: dict[str, Any] = contents.manifest.config
        self.shapes: dict[str, tuple[int, ...]] = contents.manifest.tensors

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
            fill(pieces, self._contents.tensors.read({key: piece.ranges for key, piece in pieces.items()}), self.path)
        except CorruptCheckpoint as error:
            raise CorruptCheckpoint(
                f"{error}; `ithaca checkpoints RUN_DIR --verify` shows which checkpoints are good"
            ) from None


def open_checkpoint(path: str | Location, note: Callable[[str], None] | None = None) -> Checkpoint:
    """Opens a checkpoint folder, or the newest good checkpoint of a run. `note` is told of any that are corrupt."""
    return open_together(path, Team(), note or say)


def glance_at(path: str | Location, check_sizes: bool = False) -> Checkpoint:
    """Opens the newest checkpoint whose config and state are whole, without reading any shard."""
    *older, newest = find_checkpoints(path)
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


def open_together(path: str | Location, team: Team, note: Callable[[str], None]) -> Checkpoint:
    paths = [*map(locate, team.lead(lambda: [*map(str, find_checkpoints(path))]))]
    if paths == [locate(path)]:  # There is nothing to choose, and `load` checks what it reads.
        contents = team.each(lambda: Contents.of(paths[0], team.tick))
        team.lead(lambda: (contents.check_sizes(), contents.tensors.check_structure()))
        return team.each(lambda: Checkpoint(contents))
    checkpoint, corrupt = newest_good(paths, team)
    for error in corrupt.values():
        note(f"{error}; using {checkpoint.path} instead")
    return checkpoint


def verified(path: Location, team: Team) -> Checkpoint:
    def check() -> Checkpoint:
        contents = Contents.in_run(path, team.tick)
        contents.verify(team.rank, team.size)
        return Checkpoint(contents)

    return team.each(check)


def newest_good(paths: list[Location], team: Team) -> tuple[Checkpoint, dict[Location, CorruptCheckpoint]]:
    """Returns the last good checkpoint of `paths`, and what is wrong with each one after it."""
    corrupt: dict[Location, CorruptCheckpoint] = {}
    for path in reversed(paths):
        try:
            return verified(path, team), corrupt
        except CorruptCheckpoint as error:
            corrupt[path] = error
    raise Refusal(
        f"no checkpoint in {paths[0].parent} is good: {'; '.join(map(str, corrupt.values()))}. "
        "Restore one from a backup, or choose another run.dir to start afresh"
    )
