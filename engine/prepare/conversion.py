"""`ithaca prepare` reads the inputs, cuts long documents, tokenises them and writes the files."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path
from ..data.boundaries import AUTO, NONE, Boundaries, as_setting, choose_boundaries, describe
from ..data.chat.raw import are_conversations
from ..data.checksums import checksums_of
from ..data.documents import Kinds, TextChunk, holds_records, plain_texts, record_texts
from ..data.files import not_for_training
from ..data.indexed_writer import IndexedWriter
from ..data.prepared import RECORD, Prepared, UsedTokenizer, shard_files, shard_name
from ..data.records import Broken, is_record_file
from ..data.streams import open_local, unpacked
from ..data.text import Passage, batches, cut, tokenise
from ..data.tokenizer import ByteTokenizer, Tokenizer, tokenizer_files, tokenizer_named
from ..data.unsupported import unlearned_fields
from ..job.report import say
from .conversations import ChatWriter
from .hub_datasets import pinned_tokenizer
from .inputs import Input, InputReader, find_inputs, records_of, shard_of
from .options import Options
from .output import check_name, copy_name, finished, is_intact, keep_copy, staged
from .report import count, progress_bar, skip_broken, summary
from .workers import worker_pool

WAYS_OUT = {  # The advice for a broken record is chosen by these words in its fault.
    "'messages'": "Give conversations by themselves, in a file named .jsonl, .json or .parquet, and without --field",
    "has no field": "Choose one with --field",
    "another encoding": "Save it as UTF-8",
}


def prepare(options: Options) -> str:
    """Writes the files, unless they are already finished, and returns the report."""
    name, (index, shards) = local_path(options.output, "--output"), options.shard or (0, 1)
    check_name(name, shards if options.shard else None)
    prefix = shard_name(name, index, shards) if options.shard else name
    shards_of = name if options.shard else None
    inputs = find_inputs(options.inputs, options.subset, options.split, shards_of)
    options = replace(options, tokenizer=pinned_tokenizer(options.tokenizer, shards_of))
    if options.chat_template not in (None, "plain"):
        options = replace(options, chat_template=pinned_tokenizer(options.chat_template, shards_of))
    if are_chats := not options.field and are_conversations(records_of(inputs)):
        inputs = _chat_inputs(options, inputs)
    else:
        _check_text_options(options, inputs)
    tokenizer = tokenizer_named(options.tokenizer, "--tokenizer")
    files = {} if isinstance(tokenizer, ByteTokenizer) else tokenizer_files(options.tokenizer, "--tokenizer")
    boundaries = _chat_boundaries(tokenizer, options) if are_chats else _boundaries(tokenizer, options)
    chats = ChatWriter(options, tokenizer, boundaries) if are_chats else None
    used = _used(tokenizer, boundaries or Boundaries(None, 0), copy_name(name, files))
    mine = shard_of(inputs, index, shards)
    settings = [
        used.digest,
        used.eos,
        used.bos,
        chats.settings if chats else options.field or "text",
        options.separator,
    ]
    job = _digest([settings, [(os.path.basename(file.path), file.size) for file in inputs]])
    record = Prepared(tokenizer=used, job=job, stamp=_digest([file.changed for file in mine]))

    earlier = finished(prefix)
    is_forced = options.overwrite and not options.shard  # A Slurm array that is submitted again keeps its work.
    is_kept = earlier and _is_same(earlier, record) and not is_forced and (options.skip_broken or not earlier.broken)
    if earlier and is_kept and (not options.overwrite or is_intact(prefix, earlier)):
        say(f"{prefix} is already finished, so it is skipped.")
        record = earlier
    else:
        if not options.overwrite:
            _check_same_kind(name, chats)
            _check_same_boundaries(name, tokenizer, used)
        _check_free(prefix, earlier, options)
        if chats:
            chats.write(prefix, mine, record)
        else:
            _write(prefix, mine, tokenizer, record, options)
    if record.tokenizer.folder == used.folder:
        keep_copy(name, files)
    learned = "the conversation" if chats else f"`{options.field or 'text'}`"
    for warning in unlearned_fields(", ".join(options.inputs[:3]), records_of(inputs), learned):
        say(warning)
    if options.separator and 0 < sum(record.documents) <= len(mine):
        say(f"warning: --separator {options.separator!r} split no file. Check it, and its quotes in the shell.")
    report = "\n".join([summary(prefix, [record]), *_closing_lines(name, tokenizer, record, options)])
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


def _closing_lines(name: str, tokenizer: Tokenizer, record: Prepared, options: Options) -> Iterator[str]:
    ends = describe(tokenizer, record.tokenizer.bos, record.tokenizer.eos)
    if not (stored := record.conversations):
        yield f"The {ends}."
        return
    if stored.has_completions:
        yield f"Of plain prompts with completions, the {ends}."
    elif (idle := options.for_boundaries()) and stored.has_turns:
        say(f"warning: {idle[0]} changed nothing, since the chat template writes the special tokens.")
    if (idle := options.for_templates()) and stored.has_completions and not stored.has_turns:
        say(f"warning: {idle[0]} changed no token, since plain prompts with completions go through no template.")
    keys = [f"data.train={name}", *["data.chat.broken=skip"] * bool(record.broken)]
    keys += ["data.chat.reasoning=as_rendered"] * (options.chat_reasoning == "as_rendered")
    yield f"Train on these conversations with {shlex.join(keys)}"


def _chat_inputs(options: Options, inputs: list[Input]) -> list[Input]:
    """Returns the files that training would read of these."""
    if options.separator:
        raise Refusal("--separator splits plain text files, but the inputs hold conversations. Drop it.")
    if fault := _held_out(inputs):
        raise Refusal(fault)
    if others := [file.path for file in inputs if not is_record_file(file.path)]:
        say(f"warning: left out {len(others):,} files that hold no records by their names (the first is {others[0]}).")
    return [file for file in inputs if is_record_file(file.path)]


def _held_out(inputs: list[Input]) -> str | None:
    return not_for_training([file.path for file in inputs if file.opener is open_local])  # On the hub, --split chooses.


def _check_text_options(options: Options, inputs: list[Input]) -> None:
    if given := options.for_templates():
        why = "--field names a text" if options.field else f"{inputs[0].path} holds none in .jsonl, .json or .parquet"
        raise Refusal(f"{given[0]} is for conversations, but {why}. Drop one, or check the inputs.")
    kinds = Kinds.of((file.path, file.opener) for file in inputs)
    if options.separator and kinds.records and not (kinds.text or kinds.other_text):
        raise Refusal("--separator splits plain text files, but all inputs hold records. Drop it.")
    if options.field not in (None, "text") and not kinds.records:
        raise Refusal(f"--field is for records, but {inputs[0].path} is plain text by its name. Name it .jsonl.")
    if fault := _held_out(inputs) or kinds.stray:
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


def _chat_boundaries(tokenizer: Tokenizer, options: Options) -> Boundaries | None:
    """Only plain prompts with completions need them, so a tokenizer that settles none is refused at the first such."""
    try:
        return _boundaries(tokenizer, options)
    except Refusal:
        if options.for_boundaries():
            raise
        return None


def _used(tokenizer: Tokenizer, boundaries: Boundaries, folder: str | None) -> UsedTokenizer:
    bos, eos = boundaries
    size = max(tokenizer.size, eos + 1, (bos or 0) + 1)
    digests = {"digest": tokenizer.probe_digest(size), "encoding": tokenizer.digest(size)}
    return UsedTokenizer(name=tokenizer.name, size=size, eos=eos, bos=bos, folder=folder, **digests)


def _first_prefix(name: str) -> str:
    return next((file[:-4] for file in shard_files(name) if file.endswith(".idx")), name)


def _check_same_kind(name: str, chats: ChatWriter | None) -> None:
    """Training would refuse shards that differ in this, but only after all of them were prepared."""
    other = finished(prefix := _first_prefix(name))
    if not other or (other.conversations and other.conversations.settings) == (chats and chats.settings):
        return
    held, way_on = "text", "give --field"
    if other.conversations:
        held, way_on = "conversations" + " with other chat settings" * bool(chats), "give the options that it had"
    raise Refusal(
        f"{prefix}.bin exists, and holds {held}. To go on as it began, {way_on}. Otherwise replace all of it with "
        "--overwrite, or change --output."
    )


def _check_same_boundaries(name: str, tokenizer: Tokenizer, used: UsedTokenizer) -> None:
    """Training would refuse shards that differ in BOS or EOS, but only after all of them were prepared."""
    other = finished(prefix := _first_prefix(name))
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
        progress_bar(reader.total) as show,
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


class _Reader(InputReader):
    """Reads the inputs in order, and counts in `record` what it skips."""

    def __init__(self, inputs: list[Input], tokenizer: Tokenizer, record: Prepared, options: Options) -> None:
        super().__init__(inputs)
        self._tokenizer, self._record, self._options = tokenizer, record, options

    def passages(self) -> Iterator[Passage]:
        for file in self.inputs:
            with self.opened(file) as raw:
                yield from cut(file.path, self._texts(file, raw), self._tokenizer)

    def _texts(self, file: Input, raw: IO[bytes]) -> Iterator[TextChunk]:
        if not holds_records(file.path, raw):
            if unpacked(raw).read(2) == b'{"':
                say(f"warning: {file.path} is read as plain text, but starts like JSON. For records, name it .jsonl.")
            yield from plain_texts(file.path, raw, file.part, self._options.separator)
            return
        for text, last in record_texts(file.path, raw, file.part, self._options.field or "text", self._on_broken):
            self._record.empty += not text
            yield text, last

    def _on_broken(self, record: Broken) -> None:
        if not self._options.skip_broken:
            usual = next((advice for cause, advice in WAYS_OUT.items() if cause in record.fault), "Mend the record")
            raise Refusal(f"{record.fault}. {record.way_out or usual}, or leave such records out with --skip-broken.")
        skip_broken(self._record, lambda: record.fault)
