"""`ithaca prepare` checks its options against the inputs, has the files written, and reports on them."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace

import xxhash

from ...parallel_state.errors import Refusal
from ...parallel_state.paths import local_path
from ..data.boundaries import AUTO, NONE, Boundaries, choose_boundaries, describe
from ..data.chat.raw import are_conversations
from ..data.documents import Kinds
from ..data.files import not_for_training
from ..data.prepared import Prepared, UsedTokenizer, shard_name
from ..data.records import is_record_file
from ..data.streams import open_local
from ..data.tokenizer import ByteTokenizer, Tokenizer, tokenizer_files, tokenizer_named
from ..data.unsupported import unlearned_fields
from ..job.report import say
from .conversations import ChatWriter
from .earlier import can_keep, check_free, check_name, check_same_boundaries, check_same_kind, finished
from .hub_datasets import pinned_tokenizer
from .inputs import Input, find_inputs, records_of, shard_of
from .options import Options
from .output import copy_name, keep_copy
from .report import summary
from .texts import write_texts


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
    reading = chats.settings if chats else options.field or "text"
    settings = [used.digest, used.eos, used.bos, reading, options.separator]
    job = _digest([settings, [(os.path.basename(file.path), file.size) for file in inputs]])
    record = Prepared(tokenizer=used, job=job, stamp=_digest([file.changed for file in mine]))

    if (earlier := finished(prefix)) and can_keep(prefix, earlier, record, options):
        say(f"{prefix} is already finished, so it is skipped.")
        record = earlier
    else:
        if not options.overwrite:
            check_same_kind(name, chats and chats.settings)
            check_same_boundaries(name, tokenizer, used)
        check_free(prefix, earlier, options)
        if chats:
            chats.write(prefix, mine, record)
        else:
            write_texts(prefix, mine, tokenizer, record, options)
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


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
