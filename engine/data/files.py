"""Finds the files behind an entry of `data.train` or `data.valid`, and checks that they may be trained on."""

import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator

from ...parallel_state.errors import Refusal
from ..storage.locations import in_bucket, locate
from .documents import data_files
from .globs import in_a_bucket, literal_start, on_disk
from .listing import Listing
from .prepared import TOKENIZER_COPY, shard_files
from .records import is_record_file
from .streams import suffix_of

STDLIB = "python-stdlib"
INDEXED = (".bin", ".idx")
# Windows, WSL and Spark leave these in folders, and Linux does not hide them.
LITTER = re.compile(
    r"desktop\.ini|thumbs\.db|.*\Wzone\.identifier|_success|_(common_)?metadata|_(started|committed)_\d+", re.IGNORECASE
)
SPLIT = re.compile(r"(?<![A-Za-z])(?:(train|training)|validation|valid|val|dev|test|eval)(?![A-Za-z])")
UNFINISHED = "_temporary"  # Spark and Hadoop keep the attempts of a job here.


def source_files(path: str, key: str, listing: Listing | None = None) -> list[str]:
    """Lists the files of an entry, without those that only describe raw data."""
    if not path:
        raise Refusal(f"{key} lacks a path. Name a Megatron prefix, a text file, a folder or `{STDLIB}`.")
    files = stdlib_files() if path == STDLIB else find_files(path, key, listing)
    if prefixes_in(files):
        return files
    if in_bucket(path):
        raise Refusal(
            f"{key}: {path} has no .bin and .idx files, and raw text or conversations, such as {files[0]}, are not "
            "read from a bucket. Run `ithaca prepare` on a local copy and upload its output, or name the local copy."
        )
    return data_files(files)


def spelled(source: str) -> str:
    """Returns a source's path as a `Listing` has it."""
    if not in_bucket(source):
        return os.path.expanduser(source)
    address = str(locate(source))
    return address + "/" * (source.endswith("/") or address.count("/") == 2)


def listed_start(path: str) -> str:
    """Returns the text that all files of a source start with, its records and checksums too."""
    return literal_start(path[:-3] if path.endswith(INDEXED) else path)


def find_files(source: str, key: str = "data.train", listing: Listing | None = None) -> list[str]:
    """Lists the files behind a prefix, a file, a folder or a glob, in an order that depends on their names alone."""
    path, listing = spelled(source), listing or Listing()
    if in_bucket(path):
        listing.starting(listed_start(path))  # This one listing answers all that follows.
    if pair := [path + suffix for suffix in INDEXED if listing.has(path + suffix)]:
        return pair
    if shards := shard_files(path, listing):
        return shards
    if in_bucket(path):
        files = _wanted(matches := in_a_bucket(path, listing) or in_a_bucket(f"{path}.idx", listing))
    else:
        matches = [path] if os.path.lexists(path) else on_disk(path, listing) or on_disk(f"{path}.idx", listing)
        files = files_of(matches)
    if not files:
        fault = "holds no files" if matches else "matches no file, folder or Megatron prefix (.bin and .idx)"
        way_out = f"Check the path; a relative one starts at {os.getcwd()}."
        way_out = "Check the address." if in_bucket(path) else way_out
        if not matches and re.search(r"^[\d.]+( |$)|,", source):  # It looks like Megatron's --data-path.
            way_out += " Several sources are written [a, b], or [{path: a, weight: 0.7}, {path: b, weight: 0.3}]."
        raise Refusal(f"{key}: {source} {fault}. {way_out}")
    return files


def prefixes_in(files: list[str]) -> list[str]:
    return list(dict.fromkeys(file[:-4] for file in files if file.endswith(INDEXED)))


def files_of(paths: list[str]) -> list[str]:
    """Lists these files, and those in these folders, by name."""
    files = set()
    for path in paths:
        files.update(_walk(path, lambda name: name.startswith(".")) if os.path.isdir(path) else [path])
    return _wanted(files)


def _wanted(files: Iterable[str]) -> list[str]:
    files = {file for file in files if not TOKENIZER_COPY.search(os.path.dirname(file))}
    return sorted((file for file in files if not LITTER.fullmatch(os.path.basename(file))), key=os.fsencode)


def stdlib_files() -> list[str]:
    def left_out(name: str) -> bool:
        tests_and_packages = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
        return name in tests_and_packages or name.startswith(("config-", "_sysconfigdata", "sitecustomize"))

    files = _walk(sysconfig.get_path("stdlib"), left_out)
    return sorted((file for file in files if file.endswith(".py")), key=os.fsencode)


def not_for_training(files: list[str]) -> str | None:
    """Returns a fault if a folder or glob takes in held-out or unfinished files. The paths' common start is ignored."""
    data = {file for file in files if is_record_file(file) or suffix_of(file) in ("", ".txt", *INDEXED)}
    if 2 * len(data) <= len(files):  # A source tree may well have a train/ and a test/.
        return None
    paths = list(map(os.path.abspath, files))
    shared = len(os.path.commonpath(paths))
    first: dict[bool, str] = {}
    for file, path in zip(files, paths, strict=True):
        if UNFINISHED in path[shared:].split(os.sep):
            return f"{file} is from a Spark job that has not finished, and may repeat records. Remove {UNFINISHED}/."
        if file in data and (split := SPLIT.search(path[shared:])):
            first.setdefault(bool(split[1]), file)
    if len(first) < 2:
        return None
    return (
        f"{first[False]} is held-out data by its name, and would be trained on with {first[True]}. Choose one split "
        "with a glob such as 'FOLDER/**/*train*'. To train on several, make each a source of its own."
    )


def _walk(top: str, left_out: Callable[[str], bool]) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise Refusal(f"Cannot list {error.filename}: {error.strerror}. Check the folder's permissions.")

    seen = set()
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # Links may form a loop.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not left_out(name))
        yield from (os.path.join(folder, name) for name in names if not left_out(name))
