"""Local copies of small files in a bucket, for libraries that read only local files."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import xxhash

from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.textfiles import replace_file
from .bucket_path import BucketPath, Status
from .locations import Location
from .private import private_folder

MOST_BYTES = 2**30


def local_copy(folder: Location, patterns: Sequence[str] = ("*",)) -> Path:
    """Returns a folder with the files whose paths match. A local folder stays as it is.

    A copy is named by the versions of its files, so a node's ranks and later starts share it.
    """
    if not isinstance(folder, BucketPath):
        return folder
    try:
        files = {name: status for name, status in folder.files() if any(fnmatchcase(name, it) for it in patterns)}
        if sum(status.st_size for status in files.values()) > MOST_BYTES:
            raise Refusal(f"{folder} holds over {MOST_BYTES // 2**30} GiB, which is too much; is it the right folder?")
        versions = repr(sorted((name, status.st_size, status.etag) for name, status in files.items()))
        copy = private_folder(os.environ) / f"copy-{xxhash.xxh3_128_hexdigest(versions.encode())}"
        if not all((copy / name).is_file() for name in files) or not copy.is_dir():  # /tmp may have been swept.
            _download(folder, files, copy)
    except OSError as error:
        raise Failure(f"{folder} cannot be copied to this machine: {error.strerror}") from None
    return copy


def _download(folder: BucketPath, files: dict[str, Status], copy: Path) -> None:
    copy.mkdir(exist_ok=True)
    for name, status in files.items():
        if (target := (copy / name).resolve()).is_relative_to(copy.resolve()):  # A key may hold `..`.
            target.parent.mkdir(parents=True, exist_ok=True)
            replace_file(target, (folder / name).read_range(0, status.st_size, status.etag))
