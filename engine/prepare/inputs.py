"""Finds the files that the inputs stand for, and which of their bytes belong to a shard."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO

from ...parallel_state.errors import Refusal
from ..data.checksums import CHECKSUMS
from ..data.documents import data_files
from ..data.files import files_of
from ..data.prepared import CONVERSATIONS, RECORD
from ..data.records import Scan, is_record_file, scan
from ..data.streams import open_local, open_raw, suffix_of
from . import hub_datasets as hub

DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


@dataclass(frozen=True)
class Input:
    path: str
    size: int
    changed: int
    opener: Callable[[str], IO[bytes]]
    part: range


class InputReader:
    """Opens the inputs in turn, and knows how far they have been read."""

    def __init__(self, inputs: list[Input]) -> None:
        self.inputs, self.total = inputs, sum(len(file.part) for file in inputs)
        self._bytes_before, self._open = 0, None

    @contextmanager
    def opened(self, file: Input) -> Iterator[IO[bytes]]:
        with open_raw(file.path, file.opener) as raw:
            self._open = raw, file.part
            yield raw
        self._bytes_before, self._open = self._bytes_before + len(file.part), None

    def done(self) -> int:
        if not self._open:
            return self._bytes_before
        raw, part = self._open
        return self._bytes_before + min(max(raw.tell() - part.start, 0), len(part))


def find_inputs(entries: list[str], subset: str | None, split: str | None, shards_of: str | None = None) -> list[Input]:
    """Lists the files in the order given, and by name within a folder or a glob. One named twice is read once."""
    inputs, from_hub = {}, False
    for entry in entries:
        path = os.path.expanduser(entry)
        if matches := [path] if os.path.lexists(path) else glob.glob(path, recursive=True):
            for file in _local_files(entry, matches):
                inputs.setdefault(os.path.abspath(file), _local(file))
        elif _is_dataset(entry):
            sizes = hub.dataset_files(entry.removeprefix(hub.SCHEME), subset, split or "train", shards_of)
            from_hub = True
            for file in data_files(list(sizes)):
                inputs[file] = Input(file, sizes[file], 0, hub.open_file, range(sizes[file]))
        else:
            raise Refusal(
                f"{entry} matches no file or folder. Check the path; a relative one starts at {os.getcwd()}. "
                f"A data set on the Hugging Face hub is OWNER/NAME, or {hub.SCHEME}OWNER/NAME."
            )
    if (subset or split) and not from_hub:
        raise Refusal(
            "--subset and --split choose from a data set on the hub, but all inputs are files. Choose with a glob "
            "such as 'FOLDER/**/*train*' instead."
        )
    return list(inputs.values())


def records_of(inputs: list[Input]) -> Scan:
    """Yields the records from the start of all inputs, so that all shards judge them alike."""
    for file in inputs:
        if is_record_file(file.path):
            with open_raw(file.path, file.opener) as raw:
                yield from scan(file.path, raw)


def _is_dataset(entry: str) -> bool:
    like_a_path = os.path.isdir(os.path.dirname(entry)) or is_record_file(entry) or suffix_of(entry) == ".txt"
    return entry.startswith(hub.SCHEME) or (bool(DATASET.fullmatch(entry)) and not like_a_path)


def _local_files(entry: str, matches: list[str]) -> list[str]:
    # The output may lie among the inputs.
    files = [
        file for file in files_of(matches) if not file.endswith((".bin", ".idx", RECORD, CHECKSUMS, CONVERSATIONS))
    ]
    if not files:
        raise Refusal(f"{entry} holds no files to tokenise. Name text, JSON Lines, JSON or Parquet files.")
    return data_files(files)


def _local(file: str) -> Input:
    with open_raw(file) as raw:
        status = os.fstat(raw.fileno())
    return Input(file, status.st_size, status.st_mtime_ns, open_local, range(status.st_size))


def shard_of(inputs: list[Input], index: int, count: int) -> list[Input]:
    """Lays the files end to end, and returns one of `count` equal runs of their bytes."""
    total = sum(max(file.size, 1) for file in inputs)  # An empty file must fall to some shard too.
    start, stop, chosen = total * index // count, total * (index + 1) // count, []
    for file in inputs:
        size = max(file.size, 1)
        if part := range(max(start, 0), min(stop, size)):
            chosen.append(replace(file, part=part))
        start, stop = start - size, stop - size
    return chosen
