"""Reads data sets on the Hugging Face hub like local files. The `datasets` library says which files make a split."""

import fcntl
import io
import json
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import xxhash

from ...models.hub import HubId, ask_for_commit, pinned
from ...parallel_state.errors import Failure, Refusal
from ..job.report import say

SCHEME = "hf://datasets/"
BLOCK = 2**24  # A request fetches this many bytes.
T = TypeVar("T")


def dataset_files(name: str, subset: str | None, split: str, shards_of: str | None = None) -> dict[str, int]:
    """Returns each file's size, by an address that names the commit. All shards of `shards_of` get the same."""
    return _as_for_the_first_shard(shards_of, [name, subset, split], dict, lambda: _list_files(name, subset, split))


def pinned_tokenizer(name: str, shards_of: str | None) -> str:
    if name == "bytes" or not HubId.parse(name):
        return name
    return _as_for_the_first_shard(shards_of, [name], str, lambda: pinned(name))


def _as_for_the_first_shard(output: str | None, question: list[str | None], kind: type[T], ask: Callable[[], T]) -> T:
    """A Slurm array's tasks may start days apart. The first asks the hub, and leaves the answer beside the output."""
    if output is None:
        return ask()
    digest = xxhash.xxh32_hexdigest(json.dumps(question).encode())
    path = Path(output).with_name(f".{Path(output).name}.hub-{digest}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            with suppress(ValueError):  # It is empty, or a task was killed while it wrote.
                if isinstance(answer := json.load(file), kind):
                    say(f"{question[0]} is read as the first shard found it. To start afresh, delete {path}.")
                    return answer
            answer = ask()
            file.truncate(0)
            file.write(json.dumps(answer).encode())
            return answer
    except OSError as error:
        raise Refusal(f"Cannot write in {path.parent}: {error.strerror}. Choose another --output.") from None


def _list_files(name: str, subset: str | None, split: str) -> dict[str, int]:
    try:
        import datasets
        import datasets.config
    except ImportError:
        raise Refusal(
            f'{name} is no file or folder here. To read it from the hub, run `pip install -e ".[datasets]"` '
            "in Ithaca's checkout."
        ) from None
    from huggingface_hub import HfFileSystem

    # Both would call hosts other than the hub, which a cluster's firewall or mirror does not let through.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    datasets.disable_progress_bars()
    repository, _, revision = name.partition("@")
    try:
        commit = ask_for_commit("datasets", repository, revision or "main")
        splits = datasets.load_dataset_builder(repository, subset, revision=commit).config.data_files or {}
        files = [str(file) for file in splits.get(split, [])]
        folders = dict.fromkeys(map(posixpath.dirname, files))
        listed: list[Any] = [entry for folder in folders for entry in HfFileSystem().ls(folder)]
        sizes = {f"hf://{entry['name']}": entry["size"] for entry in listed}
        found = {file: sizes[file] for file in files}
    except Exception as error:  # The libraries' errors share no base class.
        raise Refusal(
            f"{name} is no file or folder here, and cannot be read from the hub: {_cause(error)} "
            "Check the name and --subset, and set HF_TOKEN if it is private or gated."
        ) from None
    if not found:
        raise Refusal(f"{name} has no split {split!r}, only {', '.join(map(str, splits))}. Choose one with --split.")
    return found


def open_file(path: str) -> IO[bytes]:
    return io.BufferedReader(_HubFile(path))


class _HubFile(io.RawIOBase):
    """Keeps the network's errors from being taken for damage to the file."""

    def __init__(self, path: str) -> None:
        from huggingface_hub import HfFileSystem

        self._path = path
        with self._explained():
            self._file: Any = HfFileSystem().open(path, "rb", block_size=BLOCK)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self._explained():
            return self._file.readinto(buffer)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise Failure(f"Cannot download {self._path}: {_cause(error)} Run the command again.") from None


def _cause(error: Exception) -> str:
    return (" ".join(str(error).split())[:600] or type(error).__name__).rstrip(".") + "."
