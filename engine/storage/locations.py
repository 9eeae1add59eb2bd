"""A location is a local path or an address in a bucket. What both cannot do alike is done here."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path
from .bucket_path import BucketPath

Location = Path | BucketPath


def in_bucket(text: str | Location) -> bool:
    return bool(re.match(r"\s*s3://", str(text), re.IGNORECASE))


def locate(text: str | Location) -> Location:
    """Use it in place of `Path(text)`, which would make `s3://` into `s3:/`."""
    return BucketPath.parse(str(text)) if in_bucket(text) else Path(str(text)).expanduser()


def checked_location(text: str, name: str) -> Location:
    """Parses what a user gave for the key or argument `name`."""
    if re.match(r"\s*s3:(?!//)", text, re.IGNORECASE) and not os.path.exists(text):
        raise Refusal(f"{name}: an address starts with s3://, with two slashes. For a local folder, start with ./")
    if not in_bucket(text):
        return Path(local_path(text, name, "a local path or s3://BUCKET/PATH"))
    try:
        return BucketPath.parse(text)
    except Refusal as error:
        raise Refusal(f"{name}: {error}") from None


def location_parser(name: str) -> Callable[[str], Location]:
    return lambda text: checked_location(str(text), name)


def lies_in(path: str | Location, folder: str | Location) -> bool:
    return f"{locate(path).resolve()}/".startswith(f"{locate(folder).resolve()}".removesuffix("/") + "/")


def exists(path: str | Location) -> bool:
    """What is out of reach counts as gone, as for `os.path.exists`."""
    with suppress(OSError, ValueError):
        return locate(path).exists()
    return False


def is_present(path: Location) -> bool:
    """Unlike `Path.exists`, it raises where it cannot tell."""
    try:
        return bool(path.lstat()) if isinstance(path, Path) else path.exists()
    except (FileNotFoundError, NotADirectoryError):
        return False


def read_range(path: Location, start: int, length: int) -> bytes:
    """Returns fewer bytes where the file ends sooner."""
    if isinstance(path, BucketPath):
        return path.read_range(start, length)
    with path.open("rb", buffering=1024) as file:
        file.seek(start)
        return file.read(length)


def names_in(folder: Location) -> list[str]:
    """Lists all that is no folder, at any depth, by its path from this one."""
    if isinstance(folder, BucketPath):
        return [name for name, _ in folder.files()]

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    paths = (Path(inner, name) for inner, _, names in os.walk(folder, onerror=refuse) for name in names)
    return [path.relative_to(folder).as_posix() for path in paths]


def file_sizes(folder: Location) -> dict[str, int]:
    """Returns the size of each regular file among `names_in`. A bucket needs only its listing."""
    if isinstance(folder, BucketPath):
        return {name: status.st_size for name, status in folder.files()}
    return {name: (folder / name).stat().st_size for name in names_in(folder) if (folder / name).is_file()}


def remove_files(folder: Location, names: Sequence[str]) -> None:
    """Removes these, and the folders that they leave empty. What has appeared since they were listed stays."""
    if isinstance(folder, BucketPath):
        return folder.remove_files(names)
    for name in names:
        (folder / name).unlink(missing_ok=True)
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(inner)
