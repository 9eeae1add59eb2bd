"""Raw files given straight to training, tokenised in memory as `ithaca prepare` would."""

import os
from collections.abc import Iterator

import numpy as np

from ...parallel_state.errors import Refusal
from .boundaries import Boundaries
from .documents import TextChunk, holds_records, plain_texts, record_texts
from .pieces import batches, cut, tokenise
from .shards import MemoryShard
from .streams import open_raw
from .tokenizer import Tokenizer

MAX_SOURCE_BYTES = 2**30


def read_texts(
    source: str, files: list[str], tokenizer: Tokenizer, boundaries: Boundaries, format_1: bool
) -> list[MemoryShard]:
    """A shard for each file that has a document."""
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
                characters += len(text)  # a compressed file's size does not tell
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


def _refuse(fault: str) -> None:
    advice = "Mend the record, or run `ithaca prepare`, which has --field and --skip-broken."
    if "no field" in fault:
        advice += (
            " To tune on conversations, name the file .jsonl, and the fields `messages`, `prompt` and `completion`, "
            "or as in Alpaca."
        )
    raise Refusal(f"{fault}. {advice}")
