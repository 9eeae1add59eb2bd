"""The story of `ithaca prepare`: read, cut, tokenise, write."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from ..data.documents import Stretch, holds_records, may_hold_records, plain_texts, record_texts, warnings_about
from ..data.pieces import Piece, batches, cut, tokenise
from ..data.prepared import RECORD, Prepared, UsedTokenizer, shard_name
from ..data.records import is_record_file
from ..data.streams import open_raw, unpacked
from ..data.tokenizer import ByteTokenizer, HuggingFaceTokenizer, Tokenizer
from ..data.writer import IndexedWriter
from ..job.report import say
from .inputs import Input, find_inputs, shard_of
from .output import check_name, finished, staged
from .report import count, progress_bar, summary
from .workers import worker_pool

SHOWN_FAULTS = 10
WAYS_OUT = {  # by what a broken record's fault says
    "'messages'": "Conversations need no preparing: name the file in data.train. Otherwise choose a --field",
    "has no field": "Choose one with --field",
    "another encoding": "Save it as UTF-8",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command's, which has their help."""

    inputs: list[str]
    tokenizer: str
    output: str
    field: str = "text"
    separator: str | None = None
    bos: bool = False
    eos: str | None = None
    subset: str | None = None
    split: str | None = None
    shard: tuple[int, int] | None = None
    workers: int | None = None
    skip_broken: bool = False
    overwrite: bool = False


def prepare(options: Options) -> str:
    """Returns the report."""
    name, (index, shards) = os.path.expanduser(options.output), options.shard or (0, 1)
    check_name(name, shards if options.shard else None)
    prefix = shard_name(name, index, shards) if options.shard else name
    inputs = find_inputs(options.inputs, options.subset, options.split)
    _check_options(options, [file.path for file in inputs])
    tokenizer, used = _open_tokenizer(options)
    mine = shard_of(inputs, index, shards)
    settings = [used.digest, used.eos, used.bos, options.field, options.separator]
    job = _digest([settings, [(os.path.basename(file.path), file.size) for file in inputs]])
    record = Prepared(tokenizer=used, job=job, stamp=_digest([file.changed for file in mine]))

    earlier = finished(prefix)
    is_same = earlier and (earlier.job, earlier.stamp) == (job, record.stamp)
    is_forced = options.overwrite and not options.shard  # an array that is submitted again keeps what it has done
    if earlier and is_same and not is_forced and (options.skip_broken or not earlier.broken):
        say(f"{prefix} is already finished, so it is skipped.")
        record = earlier
    else:
        _check_free(prefix, earlier, options)
        _write(prefix, mine, tokenizer, record, options)
    if options.separator and 0 < sum(record.documents) <= len(mine):
        say(f"warning: --separator {options.separator!r} split no file. Check it, and its quotes in the shell.")
    report = summary(prefix, [record])
    if shards > 1:
        if not sum(record.documents):
            say(f"warning: shard {index} is empty. Only Parquet and uncompressed JSON Lines are split within a file.")
        prefixes = [shard_name(name, other, shards) for other in range(shards)]
        if all(os.path.exists(f"{other}.idx") for other in reversed(prefixes)):
            records = [other for other in map(finished, prefixes) if other and other.job == job]
            report += f"\n\nAll shards of {summary(name, records)}" * (len(records) == shards)
    return report


def _check_options(options: Options, files: list[str]) -> None:
    if options.separator and all(map(is_record_file, files)):
        raise Refusal("--separator splits plain text files, but all inputs hold records. Drop it.")
    if options.field != "text" and not any(map(may_hold_records, files)):
        raise Refusal(f"--field is for records, but {files[0]} is plain text by its name. Name it .jsonl.")
    for line in warnings_about(files):
        say(line)


def _open_tokenizer(options: Options) -> tuple[Tokenizer, UsedTokenizer]:
    if options.tokenizer != "bytes":
        tokenizer = HuggingFaceTokenizer(options.tokenizer, "--tokenizer", options.eos)
        bos = tokenizer.special("bos") if options.bos else None
    elif options.bos or options.eos:
        raise Refusal("--tokenizer bytes has no BOS, and one EOS. Drop --bos and --eos.")
    else:
        tokenizer, bos = ByteTokenizer(), None
    size = tokenizer.size
    used = UsedTokenizer(name=tokenizer.name, size=size, digest=tokenizer.digest(size), eos=tokenizer.eos, bos=bos)
    return tokenizer, used


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def _check_free(prefix: str, earlier: Prepared | None, options: Options) -> None:
    """A run may be training on what is there."""
    is_foreign = os.path.exists(f"{prefix}.bin") and not os.path.exists(prefix + RECORD)
    if (is_foreign or os.path.exists(f"{prefix}.idx")) and not options.overwrite:
        why = "is incomplete or was not written by `ithaca prepare`"
        if earlier:
            why = "was prepared from other or older inputs, or with another tokenizer or other options"
        raise Refusal(f"{prefix}.bin exists, and {why}. Replace it with --overwrite, or change --output.")


def _write(prefix: str, inputs: list[Input], tokenizer: Tokenizer, record: Prepared, options: Options) -> None:
    reader, used = _Reader(inputs, tokenizer, record, options), record.tokenizer
    work = partial(tokenise, tokenizer=tokenizer, bos=used.bos)
    with (
        staged(prefix) as (record_file, tokens_file, index_file),
        worker_pool(work, options.workers or len(os.sched_getaffinity(0))) as in_order,
        progress_bar(sum(len(file.part) for file in inputs)) as show,
    ):
        dtype = np.dtype(np.uint16 if used.size < 65500 else np.int32)  # as Megatron chooses
        writer = IndexedWriter(tokens_file, index_file, dtype)
        for ids, ends in in_order(batches(reader.pieces())):
            count(record, writer.add(ids, ends))
            record.largest_id = int(ids.max(initial=record.largest_id))
            show(reader.done(), tokens_file.tell() // dtype.itemsize)
        if not sum(record.documents) and not options.shard:
            raise Refusal(
                f"{', '.join(options.inputs[:3])}: no document has any text ({record.empty:,} are empty, and "
                f"{record.broken:,} broken). Check the inputs and --field."
            )
        writer.finish()
        record.bin_bytes = tokens_file.tell()
        record_file.write(record.model_dump_json().encode() + b"\n")


class _Reader:
    """Counts in `record` what it skips."""

    def __init__(self, inputs: list[Input], tokenizer: Tokenizer, record: Prepared, options: Options) -> None:
        self._inputs, self._tokenizer, self._record, self._options = inputs, tokenizer, record, options
        self._bytes_before, self._open = 0, None

    def pieces(self) -> Iterator[Piece]:
        for file in self._inputs:
            with open_raw(file.path, file.opener) as raw:
                self._open = raw, file.part
                yield from cut(file.path, self._texts(file, raw), self._tokenizer)
            self._bytes_before, self._open = self._bytes_before + len(file.part), None

    def done(self) -> int:
        if not self._open:
            return self._bytes_before
        raw, part = self._open
        return self._bytes_before + min(max(raw.tell() - part.start, 0), len(part))

    def _texts(self, file: Input, raw: IO[bytes]) -> Iterator[Stretch]:
        if not holds_records(file.path, raw):
            if unpacked(raw).read(2) == b'{"':
                say(f"warning: {file.path} is read as plain text, but starts like JSON. For records, name it .jsonl.")
            yield from plain_texts(file.path, raw, file.part, self._options.separator)
            return
        for text, last in record_texts(file.path, raw, file.part, self._options.field, self._on_broken):
            self._record.empty += not text
            yield text, last

    def _on_broken(self, fault: str) -> None:
        if not self._options.skip_broken:
            way_out = next((advice for cause, advice in WAYS_OUT.items() if cause in fault), "Mend the record")
            raise Refusal(f"{fault}. {way_out}, or leave such records out with --skip-broken.")
        self._record.broken += 1
        if self._record.broken <= SHOWN_FAULTS:
            say(f"skipped {fault}" + "\nFurther ones are only counted." * (self._record.broken == SHOWN_FAULTS))
