"""Tokenises files of conversations in memory, and marks the answers, which alone are learned."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....parallel_state.errors import Refusal
from ..records import Broken, Place, Scan, is_record_file, records_in
from ..shards import MemoryShard
from ..unsupported import PREFERENCES, first_records
from ..vocabulary import Vocabulary
from .census import Census, too_long
from .fields import parse_record
from .format_1 import Format1Tokenizer, parse_format_1
from .formats import BadRecord, is_conversation
from .options import advice_to_prepare
from .template import ChatTokenizer, Encoded

MAX_TOKENS = 2**30  # Each rank holds them all, at 5 bytes each.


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
    return are_conversations(records_in(files))


def are_conversations(found: Scan) -> bool:
    """The first record that is a conversation or a text decides. Preference data counts, so that it can be refused."""
    for record in first_records(found):
        if is_conversation(record):
            return True
        if "text" in record:
            return False
        if record.keys() & PREFERENCES:
            return True
    return False


def read_conversations(source: str, files: list[str], tokenizer: ChatTokenizer) -> Conversations:
    settings, seq_len, census, differs = tokenizer.settings, tokenizer.longest - 1, Census(), None
    today = tokenizer.today if isinstance(tokenizer, Format1Tokenizer) else None
    tokens, learned, bounds = array("I"), bytearray(), array("q", [0])
    origins: list[tuple[str, int]] = []
    for place, record in records_in(files):
        census.records += 1
        try:
            documents = documents_of(place, record, tokenizer)
        except BadRecord as error:
            if settings.broken == "refuse":
                raise Refusal(f"{place}: {error}. data.chat.broken=skip leaves such records out.") from None
            census.broken.add(place, error)
            continue
        if documents is None:
            if settings.overlong == "refuse":
                raise too_long(str(place), seq_len)
            census.overlong.add(place)
            continue
        if not documents:
            census.answerless.add(place)
        if today and not differs and not _is_read_as(documents, place, record, today):
            differs = place
        census.split += len(documents) > 1
        for document in documents:
            tokens.extend(document.ids)
            learned += b"\0" + document.learned[1:].tobytes()
            bounds.append(len(tokens))
            origins.append((place.path, place.row or place.line))
        if len(tokens) > MAX_TOKENS:
            raise too_many(source, tokenizer)

    census.documents, census.unwritten = len(origins), tokenizer.unwritten
    notes = census.notes(source, seq_len)
    if differs:
        notes.append(
            f"warning: {source} is read as when the run began. A new run would learn other tokens from it, or refuse "
            f"a record (the first is {differs})."
        )
    if others := [file for file in files if not is_record_file(file)]:
        notes.append(f"{source}: left out {len(others):,} files that hold no records (the first is {others[0]}).")
    ids, edges = np.asarray(tokens), np.asarray(bounds)
    return Conversations(source, ids, edges, learned=np.frombuffer(learned, bool), origins=origins, notes=notes)


def too_many(source: str, tokenizer: ChatTokenizer) -> Refusal:
    return Refusal(
        f"{source} has over {MAX_TOKENS:,} tokens, and each rank would tokenise and hold them all. "
        + advice_to_prepare(source, tokenizer)
    )


def documents_of(place: Place, record: dict[str, Any] | Broken, tokenizer: ChatTokenizer) -> list[Encoded] | None:
    """Returns the record's documents that have something to learn, or None if it is too long."""
    if isinstance(record, Broken):
        raise BadRecord(f"{record.fault}. Mend or remove the record")
    chat = (parse_format_1 if isinstance(tokenizer, Format1Tokenizer) else parse_record)(record, not place.line)
    documents = tokenizer.encode(chat) if chat else []
    return documents and [document for document in documents if document.learned[1:].any()]


def _is_read_as(documents: list[Encoded], place: Place, record: dict[str, Any] | Broken, by: ChatTokenizer) -> bool:
    try:
        others = documents_of(place, record, by) or []
    except (BadRecord, Refusal):
        return False
    return [(d.ids, d.learned[1:].tolist()) for d in documents] == [(d.ids, d.learned[1:].tolist()) for d in others]
