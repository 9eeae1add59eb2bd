"""Tokenises files of conversations in memory, and marks the answers, which alone are learned."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....parallel_state.errors import Refusal
from ..records import Broken, Place, Scan, is_record_file, records_in
from ..shards import MemoryShard
from ..unsupported import PREFERENCES, first_records
from ..vocabulary import Vocabulary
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


@dataclass
class LeftOut:
    count: int = 0
    first: str = ""

    def add(self, place: Place, fault: BadRecord | None = None) -> None:
        self.count += 1
        self.first = self.first or (f"{place}: {fault}" if fault else str(place))


@dataclass(kw_only=True)
class Census:
    """Counts what became of a source's records."""

    records: int = 0
    documents: int = 0
    split: int = 0
    """Counts the records that make several documents."""
    overlong: LeftOut = field(default_factory=LeftOut)
    answerless: LeftOut = field(default_factory=LeftOut)
    broken: LeftOut = field(default_factory=LeftOut)
    unwritten: set[str] = field(default_factory=set)

    def notes(self, source: str, seq_len: int) -> list[str]:
        """Returns lines for the start of the run, or refuses a source of which nothing is left."""
        reasons = f"over-long for data.seq_len={seq_len}", "answerless", "broken"
        notes = [
            f"{source}: left out {them.count:,} of {self.records:,} records as {reason} (the first is {them.first})."
            for reason, them in zip(reasons, (self.overlong, self.answerless, self.broken), strict=True)
            if them.count
        ]
        if not self.documents:
            way_out = "Raise data.seq_len." if self.overlong.count else "Name a source whose records have answers."
            raise Refusal(" ".join([f"{source} has no conversation to learn from.", *notes, way_out]))
        if self.split:
            notes.append(
                f"{source}: {self.split:,} conversations make several documents each, because the chat template drops "
                "the reasoning or the context of earlier answers. Each answer is learned once."
            )
        if self.unwritten:
            notes.append(f"{source}: the chat template has no place for {', '.join(sorted(self.unwritten))}.")
        return notes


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


def too_long(place: str, seq_len: int) -> Refusal:
    return Refusal(f"{place} is too long for data.seq_len={seq_len}. Raise that, or set data.chat.overlong=skip.")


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
