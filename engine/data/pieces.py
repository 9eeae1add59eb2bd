"""From texts to tokens in batches of bounded size. A long document is cut where that changes none of its tokens."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...parallel_state.errors import Refusal
from .boundaries import Boundaries
from .documents import TextChunk
from .tokenizer import Tokenizer

PIECE, BATCH, CONTEXT = 2**18, 2**17, 512  # characters
WORD_END = re.compile(r"(?<=\w)(?=\W)")


class Passage(NamedTuple):
    """A document, or as much of one as is tokenised at once."""

    text: str
    repeated: int
    """How many of its first tokens the passage before gave. The overlap is there since a text's start is special."""
    first: bool
    last: bool


class Tokens(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray
    """The offsets in `ids` at which documents end."""


def cut(path: str, chunks: Iterable[TextChunk], tokenizer: Tokenizer) -> Iterator[Passage]:
    """Cuts the texts into passages that are short enough to tokenise. An empty text is no document."""
    held, repeated, first, at = "", 0, True, PIECE
    for text, last in chunks:
        held, start = held + text, 0
        while word := WORD_END.search(held, at, len(held) - CONTEXT):
            end = word.start()
            before, across = tokenizer.ids([held[end - CONTEXT : end], held[end - CONTEXT : end + CONTEXT]])
            at = end + CONTEXT
            if across[: len(before)] == before:  # no token spans the cut, and none before it depends on what follows
                _check_length(path, end - start, tokenizer)
                yield Passage(held[start:end], repeated, first, False)
                start, repeated, first, at = end - CONTEXT, len(before), False, end + PIECE
        held, at = held[start:], max(at, len(held) - CONTEXT - 1) - start
        _check_length(path, len(held), tokenizer)
        if last:
            if held:
                yield Passage(held, repeated, first, True)
            held, repeated, first, at = "", 0, True, PIECE


def _check_length(path: str, length: int, tokenizer: Tokenizer) -> None:
    if length > tokenizer.max_characters:
        raise Refusal(
            f"{path} has a text that goes on for over {tokenizer.max_characters:,} characters without the end of a "
            "word, which is more than this tokenizer takes at once. Split it into several documents."
        )


def batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.text) + 32  # for the work that even a short one makes
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def tokenise(batch: list[Passage], tokenizer: Tokenizer, boundaries: Boundaries) -> Tokens:
    runs, ends, size = [], [], 0
    bos, eos = boundaries
    head, tail = np.array([bos or 0], np.int32), np.array([eos], np.int32)
    for passage, ids in zip(batch, tokenizer.ids([passage.text for passage in batch]), strict=True):
        run = np.array(ids, np.int32)[passage.repeated :]
        lacks_bos = passage.first and bos is not None and run[:1].tolist() != [bos]  # the text may spell it out
        runs += [head] * lacks_bos + [run] + [tail] * passage.last
        size += lacks_bos + len(run) + passage.last
        ends += [size] * passage.last
    return Tokens(np.concatenate(runs), np.array(ends, np.int64))
