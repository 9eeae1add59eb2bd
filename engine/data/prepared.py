"""Defines what `ithaca prepare` records beside its files and how it names shards, and checks that a set is whole."""

import json
import re
import reprlib
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from ...parallel_state.errors import Refusal
from .checksums import CHECKSUMS
from .listing import Listing
from .stored_files import stored_file

RECORD = ".prepared.json"
CONVERSATIONS = ".conversations"
LARGEST_RECORD = 2**20
SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})", re.DOTALL)
TOKENIZER_COPY = re.compile(r"\.tokenizer-[0-9a-f]{16}(/|$)")  # The folder is named by its content.


class UsedTokenizer(BaseModel, frozen=True):
    name: str
    size: int
    digest: str
    """This is `Tokenizer.probe_digest`."""
    eos: int
    bos: int | None
    encoding: str | None = None
    """This is `Tokenizer.digest`. Older records lack it, and `folder` too."""
    folder: str | None = Field(default=None, pattern=r"^[^/\x00]*\.tokenizer-[0-9a-f]{16}$")
    """Names the copy of the tokenizer's files that lies beside the record."""


class TableHeader(BaseModel, frozen=True):
    """Says where the header of `PREFIX.conversations` lies. It ends the file."""

    offset: NonNegativeInt
    size: int = Field(ge=0, le=2**30)
    checksum: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class StoredConversations(BaseModel, frozen=True):
    header: TableHeader
    checksum: int
    """This is the total of `PREFIX.checksums`, which cover the mask."""
    settings: str
    """Digests the chat template and the options that go with it."""
    learned: int
    """Counts the tokens that are learned."""
    has_turns: bool
    """Tells whether any record went through the chat template."""
    has_completions: bool
    """Only plain prompts with completions have the BOS and EOS that `UsedTokenizer` names."""


class Prepared(BaseModel):
    """This is the content of `PREFIX.prepared.json`."""

    format: Literal[1, 2] = 1
    """Conversations have format 2, so that a release that knows no masks refuses them."""
    tokenizer: UsedTokenizer
    job: str
    """Digests the settings and all inputs' names and sizes. The shards of one set share it."""
    stamp: str
    """Digests the times at which this shard's inputs were last changed."""
    bin_bytes: int = 0
    largest_id: int = 0
    longest: int = 0
    empty: int = 0
    broken: int = 0
    documents: list[int] = [0] * 32
    """Entry `k` counts the documents of `2**k` to `2**(k+1) - 1` tokens."""
    tokens: list[int] = [0] * 32
    """Entry `k` counts the tokens in those documents."""
    conversations: StoredConversations | None = None


def shard_name(name: str, index: int, count: int) -> str:
    return f"{name}-{index:05d}-of-{count:05d}"


def shard_place(file: str) -> tuple[int, int]:
    """Returns the index and the count in the name of one of `shard_files`."""
    *_, index, _, count = file.rpartition(".")[0].split("-")
    return int(index), int(count)


def shard_files(path: str, listing: Listing | None = None) -> list[str]:
    """Lists the .bin and .idx files of all shards under one name."""
    files = (listing or Listing()).starting(f"{path}-")
    return [file for file in files if re.fullmatch(r"-[0-9]{5}-of-[0-9]{5}\.(bin|idx)", file[len(path) :])]


def read_record(prefix: str, listing: Listing | None = None) -> Prepared | None:
    """Files that `ithaca prepare` did not write have none."""
    if not (stamp := (listing or Listing()).stamp(prefix + RECORD)):
        return None
    content = bytes(stored_file(prefix + RECORD, stamp).read(0, min(stamp.size, LARGEST_RECORD)))
    try:
        return Prepared.model_validate_json(content.decode(json.detect_encoding(content)))
    except (ValidationError, UnicodeDecodeError):
        raise Refusal(f"{prefix}{RECORD} is damaged, or from a later Ithaca. Restore it, or delete it.") from None


def check_size(prefix: str, record: Prepared, listing: Listing) -> None:
    if (stamp := listing.stamp(f"{prefix}.bin")) and stamp.size != record.bin_bytes:
        raise Refusal(
            f"{prefix}.bin has {stamp.size} bytes, but `ithaca prepare` wrote {record.bin_bytes}. Copy or prepare it "
            f"again. If another tool has replaced it, delete {prefix}{RECORD} and any {prefix}{CHECKSUMS}."
        )


def check_sets(path: str, prefixes: list[str], records: dict[str, Prepared], listing: Listing) -> None:
    """Refuses a set of shards that lacks one or mixes two jobs. `prefixes` are those of the source `path`."""
    shards = [shard for shard in map(SHARD.fullmatch, prefixes) if shard]
    if len(prefixes) > 1 or path.removesuffix(".bin").removesuffix(".idx") not in prefixes:  # A lone shard is allowed.
        for name in dict.fromkeys(shard[1] for shard in shards if shard[0] in records or shard[1] == path):
            _check_set(name, records, listing)


def _check_set(name: str, records: dict[str, Prepared], listing: Listing) -> None:
    files = set(shard_files(name, listing))
    whole = sorted(file[:-4] for file in files if file.endswith(".idx") and f"{file[:-4]}.bin" in files)
    counts = sorted({shard_place(file)[1] for file in files})
    if len(counts) > 1:
        raise Refusal(f"{name} has shards of sets of {counts[0]} and of {counts[1]}. Delete the files of one set.")
    if counts and len(whole) < counts[0]:
        missing = sorted(set(range(counts[0])) - {shard_place(f"{prefix}.idx")[0] for prefix in whole})
        raise Refusal(
            f"{name} is missing {len(missing)} of its {counts[0]} shards: {reprlib.repr(missing)[1:-1]} "
            f"({shard_name(name, missing[0], counts[0])}.bin and .idx). "
            f"Run `ithaca prepare` again with --shard {missing[0]}/{counts[0]}, and so for each that is missing."
        )
    recorded = {prefix: records[prefix] for prefix in whole if prefix in records}
    jobs = {record.job: prefix for prefix, record in recorded.items()}
    encodings = {record.tokenizer.encoding: prefix for prefix, record in recorded.items() if record.tokenizer.encoding}
    if len(differing := [*max(jobs, encodings, key=len).values()]) > 1:
        raise Refusal(
            f"{' and '.join(differing[:2])} were prepared from different inputs, or with another tokenizer or "
            "options, so documents may be lost or doubled. Run `ithaca prepare --overwrite` for every shard."
        )
