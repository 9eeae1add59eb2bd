"""Tokenises files of conversations in memory, and marks the answers, which alone are learned."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ...parallel_state.errors import Refusal
from .chat_fields import PREFERENCES, parse_record
from .chat_format_1 import Format1Tokenizer, parse_format_1
from .chat_formats import BadRecord, is_conversation
from .chat_template import ChatTokenizer, Encoded
from .records import Broken, Place, is_record_file, records_in
from .shards import MemoryShard
from .vocabulary import Vocabulary

MAX_TOKENS = 2**30  # Each rank holds them all, at 5 bytes each.
INSPECTED_RECORDS = 100


@dataclass(kw_only=True)
class Conversations(MemoryShard):
    """Most conversations are one document. No document is longer than `seq_len + 1`."""

    learned: np.ndarray
    """Is true for each token that is part of an answer, or ends one. A document's first token never is."""
    origins: Sequence[tuple[str, int]] = ()
    notes: list[str]
    """These lines tell the user at start-up what was left out, and why."""

    def read(self, start: int, stop: int, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
        return super().read(start, stop, vocabulary)[0], self.learned[start:stop]


def holds_conversations(files: list[str]) -> bool:
    """The first record that is a conversation or a text decides. Preference data counts, so that it can be refused."""
    records = (record for _, record in records_in(files) if not isinstance(record, Broken))
    for record in islice(records, INSPECTED_RECORDS):
        if is_conversation(record):
            return True
        if "text" in record:
            return False
        if record.keys() & PREFERENCES:
            return True
    return False


def read_conversations(source: str, files: list[str], tokenizer: ChatTokenizer) -> Conversations:
    settings, differs = tokenizer.settings, None
    today = tokenizer.today if isinstance(tokenizer, Format1Tokenizer) else None
    tokens, learned, bounds = array("I"), bytearray(), array("q", [0])
    origins: list[tuple[str, int]] = []
    overlong, answerless, broken, total, split = [], [], [], 0, 0
    limit = f"data.seq_len={tokenizer.longest - 1}"
    for place, record in records_in(files):
        total += 1
        try:
            documents = _documents(place, record, tokenizer)
        except BadRecord as error:
            if settings.broken == "refuse":
                raise Refusal(f"{place}: {error}. data.chat.broken=skip leaves such records out.") from None
            broken.append(place if broken else f"{place}: {error}")
            continue
        if documents is None:
            if settings.overlong == "refuse":
                raise Refusal(f"{place} is too long for {limit}. Raise that, or set data.chat.overlong=skip.")
            overlong.append(place)
            continue
        if not documents:
            answerless.append(place)
        if today and not differs and not _is_read_as(documents, place, record, today):
            differs = place
        split += len(documents) > 1
        for document in documents:
            tokens.extend(document.ids)
            learned += b"\0" + document.learned[1:].tobytes()
            bounds.append(len(tokens))
            origins.append((place.path, place.row or place.line))
        if len(tokens) > MAX_TOKENS:
            raise Refusal(f"{source} has over {MAX_TOKENS:,} tokens, and each rank holds them all. Use fewer.")

    left_out = {f"over-long for {limit}": overlong, "answerless": answerless, "broken": broken}
    notes = [
        f"{source}: left out {len(places):,} of {total:,} records as {reason} (the first is {places[0]})."
        for reason, places in left_out.items()
        if places
    ]
    if not origins:
        way_out = "Raise data.seq_len." if overlong else "Name a source whose records have answers."
        raise Refusal(" ".join([f"{source} has no conversation to learn from.", *notes, way_out]))
    if split:
        notes.append(
            f"{source}: {split:,} conversations make several documents each, because the chat template drops the "
            "reasoning or the context of earlier answers. Each answer is learned once."
        )
    if tokenizer.unwritten:
        notes.append(f"{source}: the chat template has no place for {', '.join(sorted(tokenizer.unwritten))}.")
    if differs:
        notes.append(
            f"warning: {source} is read as when the run began. A new run would learn other tokens from it, or refuse "
            f"a record (the first is {differs})."
        )
    if others := [file for file in files if not is_record_file(file)]:
        notes.append(f"{source}: left out {len(others):,} files that hold no records (the first is {others[0]}).")
    ids, edges = np.asarray(tokens), np.asarray(bounds)
    return Conversations(source, ids, edges, learned=np.frombuffer(learned, bool), origins=origins, notes=notes)


def _documents(place: Place, record: dict[str, Any] | Broken, tokenizer: ChatTokenizer) -> list[Encoded] | None:
    """Returns the record's documents that have something to learn, or None if it is too long."""
    if isinstance(record, Broken):
        raise BadRecord(f"{record.fault}. Mend or remove the record")
    chat = (parse_format_1 if isinstance(tokenizer, Format1Tokenizer) else parse_record)(record, not place.line)
    documents = tokenizer.encode(chat) if chat else []
    return documents and [document for document in documents if document.learned[1:].any()]


def _is_read_as(documents: list[Encoded], place: Place, record: dict[str, Any] | Broken, by: ChatTokenizer) -> bool:
    try:
        others = _documents(place, record, by) or []
    except (BadRecord, Refusal):
        return False
    return [(d.ids, d.learned[1:].tolist()) for d in documents] == [(d.ids, d.learned[1:].tolist()) for d in others]
