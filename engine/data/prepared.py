"""What `ithaca prepare` records beside its files, how it names shards, and what training checks against both."""

import glob
import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from ..config.schema import Config
from .tokenizer import tokenizer_named

RECORD = ".prepared.json"
SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})", re.DOTALL)


class UsedTokenizer(BaseModel):
    name: str
    size: int
    digest: str
    eos: int
    bos: int | None


class Prepared(BaseModel):
    """The content of `PREFIX.prepared.json`."""

    format: Literal[1] = 1
    tokenizer: UsedTokenizer
    job: str
    """A digest of the settings and of all inputs' names and sizes. The shards of one set share it."""
    stamp: str
    """A digest of the times at which this shard's inputs were last changed."""
    bin_bytes: int = 0
    largest_id: int = 0
    longest: int = 0
    empty: int = 0
    broken: int = 0
    documents: list[int] = [0] * 32
    """By length: entry `k` counts those of `2**k` to `2**(k+1) - 1` tokens."""
    tokens: list[int] = [0] * 32
    """In those documents."""


def shard_name(name: str, index: int, count: int) -> str:
    return f"{name}-{index:05d}-of-{count:05d}"


def shard_files(path: str) -> list[str]:
    """The .bin and .idx files of all shards under one name."""
    files = glob.glob(f"{glob.escape(path)}-{'[0-9]' * 5}-of-{'[0-9]' * 5}.*")
    return sorted(file for file in files if file.endswith((".bin", ".idx")) and SHARD.fullmatch(file[:-4]))


def read_record(prefix: str) -> Prepared | None:
    if not os.path.exists(prefix + RECORD):
        return None
    try:
        return Prepared.model_validate_json(read_text(Path(prefix + RECORD), 2**20))
    except ValidationError:
        raise Refusal(f"{prefix}{RECORD} is damaged, or from a later Ithaca. Restore it, or delete it.") from None


def check_prepared(source: str, prefixes: list[str], config: Config) -> None:
    """Files that `ithaca prepare` did not write have no record, and pass."""
    records = {prefix: record for prefix in prefixes if (record := read_record(prefix))}
    path = os.path.expanduser(source)
    shards = [shard for shard in map(SHARD.fullmatch, prefixes) if shard]
    if len(prefixes) > 1 or path.removesuffix(".bin").removesuffix(".idx") not in prefixes:  # one may be asked for
        for name in dict.fromkeys(shard[1] for shard in shards if shard[0] in records or shard[1] == path):
            _check_set(name, records)
    for prefix, record in records.items():
        if os.path.isfile(f"{prefix}.bin") and (size := os.path.getsize(f"{prefix}.bin")) != record.bin_bytes:
            raise Refusal(
                f"{prefix}.bin has {size} bytes, but `ithaca prepare` wrote {record.bin_bytes}. Copy or prepare it "
                f"again. If another tool has replaced it, delete {prefix}{RECORD}."
            )
    for prefix in {record.tokenizer.digest: prefix for prefix, record in records.items()}.values():
        _check_tokenizer(prefix, records[prefix].tokenizer, config)
    for prefix, record in records.items():
        if record.largest_id >= config.model.vocab_size:
            raise Refusal(
                f"{prefix}.bin has token id {record.largest_id}, from the tokenizer {record.tokenizer.name}, outside "
                f"model.vocab_size={config.model.vocab_size}. Raise that, or prepare it with the model's tokenizer."
            )


def _check_set(name: str, records: dict[str, Prepared]) -> None:
    files = set(shard_files(name))
    whole = sorted(file[:-4] for file in files if file.endswith(".idx") and f"{file[:-4]}.bin" in files)
    counts = sorted({int(file[-9:-4]) for file in files})
    if len(counts) > 1:
        raise Refusal(f"{name} has shards of sets of {counts[0]} and of {counts[1]}. Delete the files of one set.")
    if counts and len(whole) < counts[0]:
        missing = sorted(set(range(counts[0])) - {int(prefix[-14:-9]) for prefix in whole})
        raise Refusal(
            f"{name} is missing {len(missing)} of its {counts[0]} shards: {reprlib.repr(missing)[1:-1]} "
            f"({shard_name(name, missing[0], counts[0])}.bin and .idx). "
            f"Run `ithaca prepare` again with --shard {missing[0]}/{counts[0]}, and so for each that is missing."
        )
    if len(jobs := {records[prefix].job: prefix for prefix in whole if prefix in records}) > 1:
        raise Refusal(
            f"{' and '.join([*jobs.values()][:2])} were prepared from different inputs, or with another tokenizer or "
            "options, so documents may be lost or doubled. Run `ithaca prepare --overwrite` for every shard."
        )


def _check_tokenizer(prefix: str, used: UsedTokenizer, config: Config) -> None:
    key, name = ("data.tokenizer", config.data.tokenizer) if config.data.tokenizer else ("model.hf", config.model.hf)
    if name and name == used.name and not os.path.exists(name):  # a hub id, which need not be in reach
        return
    digest = name and _digest(name, key, used.size, _changed(name))
    if digest and digest != used.digest:
        raise Refusal(
            f"{prefix} was prepared with the tokenizer {used.name}, but {key}={name} is another: the ids would mean "
            f"other tokens. Prepare the data with that one, or set data.tokenizer={used.name} if the model is for it."
        )
    if not digest:
        other, first = next(_first_records(config), (prefix, used))
        if first.digest != used.digest:
            raise Refusal(
                f"{prefix} was prepared with the tokenizer {used.name}, but {other} with another, {first.name}. "
                "Prepare both with the same. If one only adds tokens to the other, set data.tokenizer to it."
            )


@lru_cache(maxsize=8)
def _digest(name: str, key: str, size: int, changed: object) -> str | None:
    """Kept, since a blend may have thousands of sources, and asking a hub that is out of reach takes seconds."""
    try:
        return tokenizer_named(name, key).digest(size)
    except Refusal:
        if key == "data.tokenizer":
            raise
        return None  # a model need not come with a tokenizer


def _changed(name: str) -> object:
    for path in (os.path.join(name, "tokenizer.json"), name):
        with suppress(OSError):
            status = os.stat(os.path.expanduser(path))
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _first_records(config: Config) -> Iterator[tuple[str, UsedTokenizer]]:
    """Where the config names no tokenizer, the first source's stands in."""
    for source in config.data.train:
        path = os.path.expanduser(source.path).removesuffix(".bin").removesuffix(".idx")
        for pattern in (path, f"{path}-00000-of-*", f"{path}/**/*"):
            files = sorted(glob.glob(pattern + RECORD, recursive=True))
            if files and (record := read_record(prefix := files[0].removesuffix(RECORD))):
                yield prefix, record.tokenizer
