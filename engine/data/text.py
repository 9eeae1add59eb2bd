"""Tokenises raw text in bounded batches. A long document is cut only where that changes none of its tokens."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from ...parallel_state.errors import Refusal
from .boundaries import Boundaries
from .documents import TextChunk, holds_records, plain_texts, record_texts
from .records import Broken
from .shards import MemoryShard
from .streams import open_raw
from .tokenizer import Tokenizer

MAX_SOURCE_BYTES = 2**30
PASSAGE, BATCH, CONTEXT = 2**18, 2**17, 512  # These count characters.
WORD_END = re.compile(r"(?<=\w)(?=\W)")

T = TypeVar("T")
Tokens = tuple[np.ndarray, np.ndarray]  # These are ids, and the offsets in them at which documents end.


class Passage(NamedTuple):
    """Holds a document, or as much of one as is tokenised at once."""

    text: str
    repeated: int
    """The passage before gave this many of its first tokens. They overlap because a text's start is special."""
    first: bool
    last: bool


def cut(path: str, chunks: Iterable[TextChunk], tokenizer: Tokenizer) -> Iterator[Passage]:
    """Cuts the texts into passages that are short enough to tokenise. An empty text is no document."""
    held, repeated, first, at = "", 0, True, PASSAGE
    for text, last in chunks:
        held, start = held + text, 0
        while word := WORD_END.search(held, at, len(held) - CONTEXT):
            end = word.start()
            before, across = tokenizer.ids([held[end - CONTEXT : end], held[end - CONTEXT : end + CONTEXT]])
            at = end + CONTEXT
            if across[: len(before)] == before:  # No token spans the cut, or depends on the text after it.
                _check_length(path, end - start, tokenizer)
                yield Passage(held[start:end], repeated, first, False)
                start, repeated, first, at = end - CONTEXT, len(before), False, end + PASSAGE
        held, at = held[start:], max(at, len(held) - CONTEXT - 1) - start
        _check_length(path, len(held), tokenizer)
        if last:
            if held:
                yield Passage(held, repeated, first, True)
            held, repeated, first, at = "", 0, True, PASSAGE


def _check_length(path: str, length: int, tokenizer: Tokenizer) -> None:
    if length > tokenizer.max_characters:
        raise Refusal(
            f"{path} has a text that goes on for over {tokenizer.max_characters:,} characters without the end of a "
            "word, which is more than this tokenizer takes at once. Split it into several documents."
        )


def batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    return in_batches(passages, lambda passage: len(passage.text) + 32, BATCH)  # Even a short one takes some work.


def in_batches(items: Iterable[T], size_of: Callable[[T], int], least: int) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= least:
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
        lacks_bos = passage.first and bos is not None and run[:1].tolist() != [bos]  # The text may spell it out.
        runs += [head] * lacks_bos + [run] + [tail] * passage.last
        size += lacks_bos + len(run) + passage.last
        ends += [size] * passage.last
    return np.concatenate(runs), np.array(ends, np.int64)


def read_texts(
    source: str,
    files: list[str],
    tokenizer: Tokenizer,
    boundaries: Boundaries,
    format_1: bool,
    tick: Callable[[], None],
) -> list[MemoryShard]:
    """Tokenises files in memory as `ithaca prepare` would. Returns a shard for each file that has a document."""
    characters = 0
    dtype = np.uint16 if max(tokenizer.size - 1, boundaries.eos, boundaries.bos or 0) < 2**16 else np.uint32

    def chunks(file: str) -> Iterator[TextChunk]:
        nonlocal characters
        with open_raw(file) as raw:
            if holds_records(file, raw, format_1):
                texts = record_texts(file, raw, None, "text", _refuse, format_1)
            else:
                texts = plain_texts(file, raw, None, None)
            for text, last in texts:
                characters += len(text)  # A compressed file's size does not show how much text it has.
                _check_size(source, characters)
                yield text, last

    shards = []
    for file in files:
        runs, bounds, size = [], [np.zeros(1, np.int64)], 0
        for batch in batches(cut(file, chunks(file), tokenizer)):
            ids, ends = tokenise(batch, tokenizer, boundaries)
            runs.append(ids.astype(dtype))
            bounds.append(ends + size)
            size += len(ids)
            tick()
        if runs:
            shards.append(MemoryShard(file, np.concatenate(runs), np.concatenate(bounds)))
    return shards


def check_stored_size(source: str, files: list[str]) -> None:
    _check_size(source, sum(map(os.path.getsize, filter(os.path.isfile, files))))


def _check_size(source: str, size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise Refusal(
            f"{source} has {size:,} bytes of raw text or more, over the limit of {MAX_SOURCE_BYTES:,}: "
            "each rank would tokenise and hold all of it. Use less, or run `ithaca prepare` on it."
        )


def _refuse(record: Broken) -> None:
    advice = record.way_out or "Mend the record, or run `ithaca prepare`, which has --field and --skip-broken"
    if "no field" in record.fault:
        advice += (
            ". To tune on conversations, name the file .jsonl, and the fields `messages`, `prompt` and `completion`, "
            "or as in Alpaca"
        )
    raise Refusal(f"{record.fault}. {advice}.")
