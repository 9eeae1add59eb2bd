"""`ithaca prepare` reads the inputs, cuts long documents, tokenises them and writes the files."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path
from ..data.boundaries import AUTO, NONE, Boundaries, as_setting, choose_boundaries, describe
from ..data.checksums import checksums_of
from ..data.documents import Kinds, TextChunk, holds_records, plain_texts, record_texts
from ..data.files import not_for_training
from ..data.indexed import IndexedWriter
from ..data.prepared import RECORD, Prepared, UsedTokenizer, shard_files, shard_name
from ..data.streams import open_local, open_raw, unpacked
from ..data.text import Passage, batches, cut, tokenise
from ..data.tokenizer import ByteTokenizer, Tokenizer, tokenizer_files, tokenizer_named
from ..job.report import say
from .hub_datasets import pinned_tokenizer
from .inputs import Input, find_inputs, shard_of
from .output import check_name, copy_name, finished, keep_copy, staged
from .report import count, progress_bar, summary
from .workers import worker_pool

SHOWN_FAULTS = 10
WAYS_OUT = {  # The advice for a broken record is chosen by these words in its fault.
    "'messages'": "Conversations need no preparing: name the file in data.train. Otherwise choose a --field",
    "has no field": "Choose one with --field",
    "another encoding": "Save it as UTF-8",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds the command's options. `tools/prepare.py` has their help."""

    inputs: list[str]
    tokenizer: str
    output: str
    field: str = "text"
    separator: str | None = None
    bos: bool | None = None
    bos_token: str | None = None
    eos: str | None = None
    subset: str | None = None
    split: str | None = None
    shard: tuple[int, int] | None = None
    workers: int | None = None
    skip_broken: bool = False
    overwrite: bool = False


def prepare(options: Options) -> str:
    """Writes the files, unless they are already finished, and returns the report."""
    name, (index, shards) = local_path(options.output, "--output"), options.shard or (0, 1)
    check_name(name, shards if options.shard else None)
    prefix = shard_name(name, index, shards) if options.shard else name
    shards_of = name if options.shard else None
    inputs = find_inputs(options.inputs, options.subset, options.split, shards_of)
    options = replace(options, tokenizer=pinned_tokenizer(options.tokenizer, shards_of))
    _check_options(options, inputs)
    tokenizer = tokenizer_named(options.tokenizer, "--tokenizer")
    files = {} if isinstance(tokenizer, ByteTokenizer) else tokenizer_files(options.tokenizer, "--tokenizer")
    used = _used(tokenizer, _boundaries(tokenizer, options), copy_name(name, files))
    mine = shard_of(inputs, index, shards)
    settings = [used.digest, used.eos, used.bos, options.field, options.separator]
    job = _digest([settings, [(os.path.basename(file.path), file.size) for file in inputs]])
    record = Prepared(tokenizer=used, job=job, stamp=_digest([file.changed for file in mine]))

    earlier = finished(prefix)
    is_forced = options.overwrite and not options.shard  # A Slurm array that is submitted again keeps its work.
    if earlier and _is_same(earlier, record) and not is_forced and (options.skip_broken or not earlier.broken):
        say(f"{prefix} is already finished, so it is skipped.")
        record = earlier
    else:
        if not options.overwrite:
            _check_same_boundaries(name, tokenizer, used)
        _check_free(prefix, earlier, options)
        _write(prefix, mine, tokenizer, record, options)
    if record.tokenizer.folder == used.folder:
        keep_copy(name, files)
    if options.separator and 0 < sum(record.documents) <= len(mine):
        say(f"warning: --separator {options.separator!r} split no file. Check it, and its quotes in the shell.")
    report = f"{summary(prefix, [record])}\nThe {describe(tokenizer, used.bos, used.eos)}."
    if shards > 1:
        if not sum(record.documents):
            say(f"warning: shard {index} is empty. Only Parquet and uncompressed JSON Lines are split within a file.")
        prefixes = [shard_name(name, other, shards) for other in range(shards)]
        if all(os.path.exists(f"{other}.idx") for other in reversed(prefixes)):
            records = [other for other in map(finished, prefixes) if other and other.job == job]
            report += f"\n\nAll shards of {summary(name, records)}" * (len(records) == shards)
    return report


def _is_same(earlier: Prepared, new: Prepared) -> bool:
    same_encoding = earlier.tokenizer.encoding in (None, new.tokenizer.encoding)  # An older record has none.
    return same_encoding and (earlier.job, earlier.stamp) == (new.job, new.stamp)


def _check_options(options: Options, inputs: list[Input]) -> None:
    kinds = Kinds.of((file.path, file.opener) for file in inputs)
    if options.separator and kinds.records and not (kinds.text or kinds.other_text):
        raise Refusal("--separator splits plain text files, but all inputs hold records. Drop it.")
    if options.field != "text" and not kinds.records:
        raise Refusal(f"--field is for records, but {inputs[0].path} is plain text by its name. Name it .jsonl.")
    local = [file.path for file in inputs if file.opener is open_local]  # On the hub, --split has chosen.
    if fault := not_for_training(local) or kinds.stray:
        raise Refusal(fault)


def _boundaries(tokenizer: Tokenizer, options: Options) -> Boundaries:
    bos = options.bos_token or (NONE if options.bos is False else AUTO)
    if options.bos is False and options.bos_token:
        raise Refusal("--no-bos contradicts --bos-token. Drop one.")
    if not (options.bos and bos == AUTO):
        return choose_boundaries(tokenizer, bos, options.eos or AUTO, "--")
    if isinstance(tokenizer, ByteTokenizer):
        raise Refusal("--tokenizer bytes has no BOS. Drop --bos.")
    return choose_boundaries(tokenizer, NONE, options.eos or AUTO, "--")._replace(bos=tokenizer.declared("bos"))


def _used(tokenizer: Tokenizer, boundaries: Boundaries, folder: str | None) -> UsedTokenizer:
    bos, eos = boundaries
    size = max(tokenizer.size, eos + 1, (bos or 0) + 1)
    digests = {"digest": tokenizer.probe_digest(size), "encoding": tokenizer.digest(size)}
    return UsedTokenizer(name=tokenizer.name, size=size, eos=eos, bos=bos, folder=folder, **digests)


def _check_same_boundaries(name: str, tokenizer: Tokenizer, used: UsedTokenizer) -> None:
    """Training would refuse shards that differ in BOS or EOS, but only after all of them were prepared."""
    prefix = next((file[:-4] for file in shard_files(name) if file.endswith(".idx")), name)
    other = finished(prefix)
    if not other or other.tokenizer.digest != used.digest:
        return
    if (bos := other.tokenizer.bos, eos := other.tokenizer.eos) != (used.bos, used.eos):
        start = "--no-bos" if bos is None else f"--bos-token {as_setting(tokenizer, bos)!r}"
        raise Refusal(
            f"{prefix}.bin exists, with other options: its {describe(tokenizer, bos, eos)}, but now "
            f"{describe(tokenizer, used.bos, used.eos)}. To go on as it began, give {start} --eos "
            f"{as_setting(tokenizer, eos)!r}. Otherwise replace all of it with --overwrite, or change --output."
        )


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def _check_free(prefix: str, earlier: Prepared | None, options: Options) -> None:
    """Refuses to replace earlier output unasked, since a run may be training on it."""
    is_foreign = os.path.exists(f"{prefix}.bin") and not os.path.exists(prefix + RECORD)
    if (is_foreign or os.path.exists(f"{prefix}.idx")) and not options.overwrite:
        why = "is incomplete or was not written by `ithaca prepare`"
        if earlier:
            why = "was prepared from other or older inputs, or with another tokenizer or other options"
        raise Refusal(f"{prefix}.bin exists, and {why}. Replace it with --overwrite, or change --output.")


def _write(prefix: str, inputs: list[Input], tokenizer: Tokenizer, record: Prepared, options: Options) -> None:
    reader, used = _Reader(inputs, tokenizer, record, options), record.tokenizer
    work = partial(tokenise, tokenizer=tokenizer, boundaries=Boundaries(used.bos, used.eos))
    with (
        staged(prefix) as (record_file, checksums_file, tokens_file, index_file),
        worker_pool(work, options.workers or len(os.sched_getaffinity(0))) as in_order,
        progress_bar(sum(len(file.part) for file in inputs)) as show,
    ):
        dtype = np.dtype(np.uint16 if used.size < 65500 else np.int32)  # Megatron chooses alike.
        writer = IndexedWriter(tokens_file, index_file, dtype)
        for ids, ends in in_order(batches(reader.passages())):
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
        checksums_file.write(checksums_of(tokens_file, index_file))
        record_file.write(record.model_dump_json().encode() + b"\n")


class _Reader:
    """Reads the inputs in order, and counts in `record` what it skips."""

    def __init__(self, inputs: list[Input], tokenizer: Tokenizer, record: Prepared, options: Options) -> None:
        self._inputs, self._tokenizer, self._record, self._options = inputs, tokenizer, record, options
        self._bytes_before, self._open = 0, None

    def passages(self) -> Iterator[Passage]:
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

    def _texts(self, file: Input, raw: IO[bytes]) -> Iterator[TextChunk]:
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
