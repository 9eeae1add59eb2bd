"""All that the server reads of a run goes through here, so that no link leads it out of the runs' folder."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...engine.checkpoint import holder
from ...engine.config.keys import shown
from ...engine.config.stored import CONFIG, STAGE_NAME
from ...engine.config.yaml_reader import read_yaml
from ...engine.watch.metrics_file import NAME as METRICS
from ...parallel_state.errors import Failure, Refusal

# The page keeps these files in a run's folder.
LAUNCH_CONFIG, LAUNCH, LOG = "ui/config.yaml", "ui/launch.json", "ui/train.log"
DIRECTORY, STOP = "ui/directory", "ui/stop"  # They say where it started, and which job the page asked to stop.
RESUME = "ui/resume.json"  # It has what was last typed to resume the run.
MAX_DEPTH = 3
MAX_CONFIG_BYTES = 2**20
_SLURM_SUFFIXES = (".sbatch", ".log", ".words")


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
        return found or ({".": self.root} if self._is_run(self.root) else {})

    def run(self, name: str) -> Path:
        path = self.root / name
        if "\0" in name or not _is_text(name) or not self.contains(path) or not self._is_run(path):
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

    def newest(self, folder: Path, pattern: str) -> Path:
        paths = (path for path in self.entries(folder) if path.match(pattern))
        return max(paths, key=self.changed_at, default=folder / "none")

    def has_used_slurm(self, run: Path) -> bool:
        """A folder `slurm` may also be a run of that name, or hold runs."""
        return any(path.suffix in _SLURM_SUFFIXES for path in self.entries(run / "slurm"))

    def config_of(self, run: Path) -> tuple[Path, dict[str, Any]]:
        """Returns the config of the last or the planned start. It is only parsed: loading it could read other files."""
        written = filter(self.changed_at, [run / CONFIG, run / LAUNCH_CONFIG])
        path = next(written, None) or self.newest(run / "slurm", "config-*.yaml")
        return path, _settings(self.tail(path, MAX_CONFIG_BYTES).text)

    def stages_of(self, run: Path) -> dict[str, dict[str, Any]]:
        return stages_in(self.config_of(run)[1])

    def recipe_of(self, run: Path) -> Path | None:
        return run.parent if run != self.root and run.name in self.stages_of(run.parent) else None

    def _runs_in(self, folder: Path, depth: int) -> Iterator[Path]:
        for path in self.entries(folder):
            if _is_text(path.name) and os.path.isdir(path) and not os.path.islink(path):
                if self._is_run(path):
                    yield path
                if stages := [path / name for name in self.stages_of(path)]:
                    yield from (stage for stage in stages if self.contains(stage) and self._is_run(stage))
                elif depth > 1 and not path.name.startswith(".") and not _has_file(path, METRICS):
                    yield from self._runs_in(path, depth - 1)

    def _is_run(self, path: Path) -> bool:
        has_trained = _has_file(path, METRICS) or os.path.lexists(path / holder.FOLDER)
        return has_trained or _has_file(path, LAUNCH) or self.has_used_slurm(path) or bool(self.stages_of(path))


def stages_in(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the keys of a resolved recipe's stages, by name. Any other config has none."""
    with suppress(LookupError, TypeError):
        return {it["name"]: it for it in config["stages"] if it["resolved"] and STAGE_NAME.fullmatch(it["name"])}
    return {}


def _has_file(folder: Path, name: str) -> bool:
    return os.path.lexists(folder / name) and not os.path.isdir(folder / name)


@lru_cache(maxsize=1024)
def _settings(text: str) -> dict[str, Any]:
    with suppress(Failure):
        if isinstance(settings := read_yaml(text, CONFIG), dict):
            return settings
    return {}


def _is_text(name: str) -> bool:
    """A name that is not UTF-8 cannot be a `run.dir`."""
    return name == name.encode(errors="replace").decode()
