"""Data sets on the Hugging Face hub. `datasets` says which files make a split; they are then read like local ones."""

import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ...parallel_state.errors import Failure, Refusal

SCHEME = "hf://datasets/"
BLOCK = 2**24  # bytes in a request


def dataset_files(name: str, subset: str | None, split: str) -> dict[str, int]:
    """Each file's size, by an address that names the commit."""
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
        splits = datasets.load_dataset_builder(repository, subset, revision=revision or None).config.data_files or {}
        files = [str(file) for file in splits.get(split, [])]
        folders = dict.fromkeys(map(posixpath.dirname, files))
        listed: list[Any] = [entry for folder in folders for entry in HfFileSystem().ls(folder)]
        sizes = {f"hf://{entry['name']}": entry["size"] for entry in listed}
        found = {file: sizes[file] for file in files}
    except Exception as error:  # they share no base class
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
