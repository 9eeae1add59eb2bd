"""Local copies of small folders in a bucket, for libraries that read only local files."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from ...parallel_state.errors import Failure, Refusal
from .bucket_path import BucketPath
from .locations import Location

MOST_BYTES = 2**30
_WEIGHTS = (".distcp", ".safetensors", ".pt", ".bin")  # A tokenizer may lie beside these, and needs none of them.


def local_copy(folder: Location) -> Path:
    """Returns a folder with the same files, weights apart, which lasts as long as this process. A local one stays."""
    return _downloaded(folder, os.getpid()) if isinstance(folder, BucketPath) else folder


@cache
def _downloaded(folder: BucketPath, pid: int) -> Path:
    try:
        sizes = {name: status.st_size for name, status in folder.files() if not name.endswith(_WEIGHTS)}
        if sum(sizes.values()) > MOST_BYTES:
            raise Refusal(f"{folder} holds over {MOST_BYTES // 2**30} GiB, so it is no tokenizer; is it the right one?")
        copy = Path(tempfile.mkdtemp(prefix="ithaca-copy-"))
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        for name in sizes:
            if (target := (copy / name).resolve()).is_relative_to(copy.resolve()):  # A key may hold `..`.
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes((folder / name).read_bytes())
    except OSError as error:
        raise Failure(f"{folder} cannot be copied to this machine: {error.strerror}") from None
    return copy
