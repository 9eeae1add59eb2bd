"""Compares a command with the output that is there already, to keep it or to refuse."""

import os

from ...parallel_state.errors import Refusal
from ..data.boundaries import as_setting, describe
from ..data.chat.table import ChatTable
from ..data.indexed import IndexedShard, index_bytes
from ..data.prepared import (
    CONVERSATIONS,
    RECORD,
    Prepared,
    UsedTokenizer,
    read_record,
    shard_files,
    shard_place,
)
from ..data.tokenizer import Tokenizer
from .options import Options
from .output import SUFFIXES


def check_name(name: str, count: int | None) -> None:
    """Training would mix, or overlook, what a run with another --shard has left under the same name."""
    if os.path.basename(name) in ("", ".", ".."):
        raise Refusal(f"--output {name!r} is a folder. Give the start of the files' names, such as corpus/web.")
    if name.endswith(SUFFIXES):
        raise Refusal(f"--output {name!r} gets .bin and .idx added. Give it without its ending.")
    others = [file for file in shard_files(name) if shard_place(file)[1] != count]
    others += [f"{name}.idx"] * (count is not None and os.path.exists(f"{name}.idx"))
    if others:
        raise Refusal(
            f"{others[0]} is from a run with another number of shards. Delete that run's files, or change --output."
        )


def finished(prefix: str) -> Prepared | None:
    """Returns the record, if the files are all there and as long as it says."""
    try:
        record, sizes = read_record(prefix), (os.path.getsize(f"{prefix}.bin"), os.path.getsize(f"{prefix}.idx"))
        if (
            record
            and record.conversations
            and os.path.getsize(prefix + CONVERSATIONS) != record.conversations.header.end
        ):
            return None
    except (OSError, Refusal):
        return None
    documents = sum(record.documents) if record else 0
    return record if record and sizes == (record.bin_bytes, index_bytes(documents, documents)) else None


def _is_intact(prefix: str, record: Prepared) -> bool:
    """Reads finished files whole, and compares them with their checksums."""
    try:
        (shard := IndexedShard(prefix)).verify_whole()
        if record.conversations:
            ChatTable(shard, record.conversations).verify_whole()
    except Refusal:
        return False
    return True


def can_keep(prefix: str, earlier: Prepared, new: Prepared, options: Options) -> bool:
    """With --overwrite, only a shard is kept, so that a Slurm array that is submitted again keeps its intact work."""
    same_encoding = earlier.tokenizer.encoding in (None, new.tokenizer.encoding)  # An older record has none.
    if not same_encoding or (earlier.job, earlier.stamp) != (new.job, new.stamp):
        return False
    if earlier.broken and not options.skip_broken:
        return False
    return not options.overwrite or (bool(options.shard) and _is_intact(prefix, earlier))


def _first_prefix(name: str) -> str:
    return next((file[:-4] for file in shard_files(name) if file.endswith(".idx")), name)


def check_same_kind(name: str, chat_settings: str | None) -> None:
    """Training would refuse shards that differ in this, but only after all of them were prepared."""
    other = finished(prefix := _first_prefix(name))
    if not other or (other.conversations and other.conversations.settings) == chat_settings:
        return
    held, way_on = "text", "give --field"
    if other.conversations:
        held, way_on = (
            "conversations" + " with other chat settings" * bool(chat_settings),
            "give the options that it had",
        )
    raise Refusal(
        f"{prefix}.bin exists, and holds {held}. To go on as it began, {way_on}. Otherwise replace all of it with "
        "--overwrite, or change --output."
    )


def check_same_boundaries(name: str, tokenizer: Tokenizer, used: UsedTokenizer) -> None:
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


def check_free(prefix: str, earlier: Prepared | None, options: Options) -> None:
    """Refuses to replace earlier output unasked, since a run may be training on it."""
    is_foreign = os.path.exists(f"{prefix}.bin") and not os.path.exists(prefix + RECORD)
    if (is_foreign or os.path.exists(f"{prefix}.idx")) and not options.overwrite:
        why = "is incomplete or was not written by `ithaca prepare`"
        if earlier:
            why = "was prepared from other or older inputs, or with another tokenizer or other options"
        raise Refusal(f"{prefix}.bin exists, and {why}. Replace it with --overwrite, or change --output.")
