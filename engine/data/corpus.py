"""Presents a source as one stream of tokens, and cuts samples from it."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Literal

import numpy as np

from ..storage.locations import in_bucket
from ..storage.threads import concurrently, reading_threads
from .boundaries import Reading
from .integrity import Version
from .long_documents import LongDocuments
from .shards import Found, Shard, ShardSlice
from .vocabulary import Vocabulary

Kind = Literal["tokens", "text", "conversations", "plugin"]


@dataclass(frozen=True)
class Sample:
    tokens: np.ndarray
    """Holds `seq_len + 1` ids as int64: the inputs and, one further on, their targets."""
    document_starts: np.ndarray
    """Holds the offsets in `1..seq_len` at which a new document begins, as int64, ascending and distinct."""
    learned: np.ndarray | None = None
    """Holds a bool for each token: whether it may be a target. Prompts and padding may not. None allows all."""
    source: str = ""
    """Names the entry of `data.train` or `data.valid` that it is from."""


@dataclass(frozen=True)
class DocumentSpan:
    """Names tokens `[start, stop)` of document number `document` in `file`, which belongs to the entry `source`."""

    source: str
    file: str
    document: int
    start: int
    stop: int


@dataclass
class Corpus:
    """Lays parts of shards end to end."""

    source: str
    parts: Sequence[ShardSlice | LongDocuments]
    vocabulary: Vocabulary
    reading: Reading
    fingerprint: str
    packed: bool
    notes: list[str]
    kind: Kind
    version: Version | None
    """It is None if the fingerprint covers every token."""

    def __post_init__(self) -> None:
        self.parts = [part for part in self.parts if part.size]
        self._starts = [0, *accumulate(part.size for part in self.parts)]
        self.size, self.documents = self._starts[-1], sum(part.documents for part in self.parts)
        self.threads = reading_threads(in_bucket(self.source))
        """This many of its parts are best read at once."""

    def find(self, start: int, stop: int) -> Iterator[Found]:
        index = bisect_right(self._starts, start) - 1
        while (offset := self._starts[index]) < stop:
            part = self.parts[index]
            yield part.find(max(start - offset, 0), min(stop - offset, part.size))
            index += 1

    def bounds(self, start: int, stop: int) -> np.ndarray:
        """Returns the bounds of the documents that tokens `[start, stop)` touch."""
        found = list(self.find(start, stop))
        head = start - (found[0].starts[0] - found[0].heads[0])
        return np.cumsum(np.concatenate([[head], *(each.ends - each.heads for each in found)]))

    def describe(self, share: float, epochs: float) -> list[str]:
        """Returns start-up lines, for a run that gives it this share of the samples and reaches this many epochs."""
        line = (
            f"{self.source}: {self.size:,} tokens, {self.documents:,} document{'s' * (self.documents != 1)}, "
            f"{100 * share:.4g}% of the samples, {epochs:,.2f} epochs"
        )
        return [line + (f" (repeats: up to {math.ceil(epochs):,} times each)" if epochs > 1 else ""), *self.notes]


@dataclass(frozen=True)
class Cut:
    """Says where a sample's tokens lie. Padding fills what the pieces leave of `seq_len + 1`."""

    corpus: Corpus
    seq_len: int
    pieces: Sequence[Sequence[int]]
    """Each is a range `[start, stop)` of the corpus."""
    undivided: bool = False
    """If set, no piece crosses a document's end."""

    @classmethod
    def window(cls, corpus: Corpus, seq_len: int, number: int) -> "Cut":
        """Returns a window by its number. The one after the last whole window is padded."""
        return cls(corpus, seq_len, [(number * seq_len, min((number + 1) * seq_len + 1, corpus.size))])

    def lengths(self) -> np.ndarray:
        """Returns the lengths of its documents, without reading a token."""
        if self.undivided:
            return np.diff(self.pieces)[:, 0]
        return np.concatenate([found.stops - found.starts for found in self._found()])

    def sample(self) -> Sample:
        tokens, learned = np.zeros(self.seq_len + 1, np.int64), np.zeros(self.seq_len + 1, bool)
        lengths, reads, filled = [], [], 0
        for shard, _, _, _, starts, stops in self._found():
            lengths.append(stops - starts)
            gaps = starts[1:] != stops[:-1]  # Adjacent documents are read in one go.
            for start, stop in zip(starts[np.r_[True, gaps]].tolist(), stops[np.r_[gaps, True]].tolist(), strict=True):
                reads.append((shard, start, stop, slice(filled, filled := filled + stop - start)))

        def fill(read: tuple[Shard, int, int, slice]) -> None:
            shard, start, stop, place = read
            tokens[place], learned[place] = shard.read(start, stop, self.corpus.vocabulary)

        concurrently(fill, reads, self.corpus.threads)
        ends = np.cumsum(np.concatenate(lengths))
        return Sample(tokens, ends[ends <= self.seq_len], None if learned.all() else learned, self.corpus.source)

    def spans(self) -> list[DocumentSpan]:
        spans = []
        for shard, numbers, heads, _, starts, stops in self._found():
            for number, start, stop in np.stack([numbers, starts - heads, stops - heads], 1).tolist():
                file, document = shard.origins[number] if shard.origins else (shard.path, number)
                spans.append(DocumentSpan(self.corpus.source, file, document, start, stop))
        return spans

    def _found(self) -> Iterator[Found]:
        corpus = self.corpus
        return chain.from_iterable(concurrently(lambda piece: [*corpus.find(*piece)], self.pieces, corpus.threads))
