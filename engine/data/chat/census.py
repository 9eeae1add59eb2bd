"""Counts what became of a source's records, raw or prepared, and tells the user."""

from dataclasses import dataclass, field

from ....parallel_state.errors import Refusal
from ..records import Place
from .formats import BadRecord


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


def too_long(place: str, seq_len: int) -> Refusal:
    return Refusal(f"{place} is too long for data.seq_len={seq_len}. Raise that, or set data.chat.overlong=skip.")
