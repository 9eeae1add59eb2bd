"""Opens a checkpoint of any format, and checks that it is whole. It needs no torch."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

from ..storage.checkpoints import STATE, step_of
from ..storage.locations import Location, file_sizes
from .files import CorruptCheckpoint, check_size, explained
from .format_1 import ArchivedTensors
from .manifest import TOKENIZER, ListedFiles, log_name, parse_object, read_manifest
from .stacked import StackedTensors


class Contents(ListedFiles):
    @classmethod
    def of(cls, path: Location, tick: Callable[[], None] = lambda: None) -> Self:
        return cls(path, read_manifest(path), tick)

    @classmethod
    def in_run(cls, path: Location, tick: Callable[[], None] = lambda: None) -> Self:
        """A run orders its checkpoints by their names, so those must be true."""
        if (contents := cls.of(path, tick)).manifest.step != step_of(path):
            raise CorruptCheckpoint(f"{path} holds step {contents.manifest.step}, which is not what its name says")
        return contents

    @cached_property
    def tensors(self) -> StackedTensors | ArchivedTensors:
        return (StackedTensors if self.manifest.is_stacked else ArchivedTensors)(self)

    def state(self) -> dict[str, Any]:
        return parse_object(self.path / STATE, self.read(STATE))

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the tokenizer's files, by their paths within its folder."""
        names = [name for name in self.manifest.files if name.startswith(f"{TOKENIZER}/")]
        return {name.removeprefix(f"{TOKENIZER}/"): self.read(name) for name in names}

    def log(self, name: str) -> Iterator[bytes] | None:
        """Returns the blocks of one of `Record.logs`, if it is stored."""
        return self.blocks(stored) if (stored := log_name(name, self.manifest.id)) in self.manifest.files else None

    def file_sizes(self) -> dict[str, int]:
        return {name: record.size for name, record in self.manifest.files.items()} | self.tensors.file_sizes()

    def check_sizes(self) -> None:
        """Finds missing and truncated files without reading them."""
        check_sizes(self.path, self.file_sizes())

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Reads and checks every byte. Ranks divide that work by each taking one of several `shares`."""
        if share == 0:
            self.check_sizes()
        files = sorted(self.manifest.files, key=lambda name: -self.manifest.files[name].size)
        for name in files[share::shares]:
            self.verify_file(name)
        if share == shares - 1:
            self.state()
        self.tensors.verify(share, shares)


def check_sizes(folder: Location, saved: dict[str, int]) -> None:
    with explained(f"{folder} cannot be read", "Check its permissions and its storage, then try again"):
        found = file_sizes(folder)
    for name, size in saved.items():
        if found.get(name) != size:
            check_size(folder / name, size)
