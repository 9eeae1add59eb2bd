"""All that the server reads of a run goes through here, so that no link leads it out of the runs' folder."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ...engine.checkpoint import holder
from ...engine.config.keys import shown
from ...engine.watch.metrics_file import NAME as METRICS
from ...parallel_state.errors import Refusal

# The page keeps these files in a run's folder.
LAUNCH_CONFIG, LAUNCH, LOG = "ui/config.yaml", "ui/launch.json", "ui/train.log"
DIRECTORY, STOP = "ui/directory", "ui/stop"  # They say where it started, and which job the page asked to stop.
_SIGNS_OF_A_RUN = (METRICS, holder.FOLDER, "slurm", LAUNCH)
MAX_DEPTH = 3


class Tail(NamedTuple):
    content: bytes = b""
    changed_at: float = 0.0  # It is 0 if there is no such file.

    @property
    def text(self) -> str:
        return self.content.decode(json.detect_encoding(self.content), "replace")


class RunsFolder:
    def __init__(self, path: Path) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(path)))
        if os.path.lexists(self.root) and not os.path.isdir(self.root):
            raise Refusal(f"{path} is not a folder. Give the folder that holds the runs, such as runs.")

    def contains(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def runs(self) -> dict[str, Path]:
        """Returns the runs by name, which is the path from the root."""
        found = {str(path.relative_to(self.root)): path for path in self._runs_in(self.root, MAX_DEPTH)}
        return found or ({".": self.root} if _is_run(self.root) else {})

    def run(self, name: str) -> Path:
        path = self.root / name
        if "\0" in name or not _is_text(name) or not self.contains(path) or not _is_run(path):
            raise Refusal(f"{self.root} has no run {shown(name)}")
        return Path(os.path.realpath(path))

    def entries(self, folder: Path) -> list[Path]:
        with suppress(OSError):
            return sorted(folder.iterdir()) if self.contains(folder) else []
        return []

    def changed_at(self, path: Path) -> float:
        with suppress(OSError):
            return path.stat().st_mtime if self.contains(path) else 0.0
        return 0.0

    @contextmanager
    def reading(self, path: Path) -> Iterator[BinaryIO]:
        """Raises an OSError for anything but a regular file inside the runs' folder."""
        if not self.contains(path):
            raise PermissionError(f"{path} leads out of {self.root}")
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            # The open file is checked again, since a link may have been changed in between.
            opened = Path(os.readlink(f"/proc/self/fd/{file.fileno()}"))
            if not (opened.is_relative_to(self.root) and stat.S_ISREG(os.fstat(file.fileno()).st_mode)):
                raise PermissionError(f"{path} is not a file in {self.root}")
            yield file

    def tail(self, path: Path, most_bytes: int = 2**16) -> Tail:
        """Returns the file, or the whole lines at its end if it is longer than `most_bytes`."""
        with suppress(OSError), self.reading(path) as file:
            status = os.fstat(file.fileno())
            start = file.seek(max(0, status.st_size - most_bytes))
            content = file.read(most_bytes)
            return Tail(content[content.find(b"\n", 0, -1) + 1 :] if start else content, status.st_mtime)
        return Tail()

    def check_writable(self, run: Path) -> None:
        """A job writes into its folder, and into the folders there."""
        inner = self.entries(run)
        for path in [run, *inner, *(entry for folder in inner for entry in self.entries(folder))]:
            if not self.contains(path):
                raise Refusal(f"{path} leads out of {self.root}, so the page leaves this run to the command line.")

    def _runs_in(self, folder: Path, depth: int) -> Iterator[Path]:
        for path in self.entries(folder):
            if _is_text(path.name) and os.path.isdir(path) and not os.path.islink(path):
                if _is_run(path):
                    yield path
                # A submitted recipe has its job's files, and the folders in it have the metrics.
                if depth > 1 and not path.name.startswith(".") and not os.path.lexists(path / METRICS):
                    yield from self._runs_in(path, depth - 1)


def _is_run(path: Path) -> bool:
    return any(os.path.lexists(path / name) for name in _SIGNS_OF_A_RUN)


def _is_text(name: str) -> bool:
    """A name that is not UTF-8 cannot be a `run.dir`."""
    return name == name.encode(errors="replace").decode()
