"""Refuses raw conversations that are too many to hold, from a sample of them and before all are tokenised."""

import io
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import IO, Any

import numpy as np

from ..records import MAX_RECORD_CHARACTERS, Broken, Place, Scan, holds_lines, is_record_file, scan
from ..streams import open_raw, peek, unpacked
from .formats import BadRecord
from .raw import MAX_TOKENS, documents_of, too_many
from .template import ChatTokenizer

PROBES = 64, 256, 1024  # The next number of places is tried only if the last leaves a doubt.
PROBE_BYTES, PROBE_ROWS = 2**14, 8
# A source is sampled only if its files have a byte for this many of the tokens that it may have.
MOST_TOKENS_A_BYTE = 16
# A source that fits must never be refused, so only this share of an estimate counts, less this many standard errors.
TRUSTED_SHARE, STANDARD_ERRORS = 0.8, 4
STREAM_PROBES = 512  # Of a file without random access, about this many records are tokenised until the limit is met.
LONGEST_STRIDE = 2**14


def check_size(source: str, files: list[str], tokenizer: ChatTokenizer) -> None:
    sizes = {file: os.path.getsize(file) for file in files if is_record_file(file)}
    if sum(sizes.values()) * MOST_TOKENS_A_BYTE < MAX_TOKENS:
        return
    seekable = {file: size for file, size in sizes.items() if size and _has_random_access(file)}
    least = 0.0
    for probes in PROBES:
        terms = [density * sum(seekable.values()) / probes for density in _probed(seekable, probes, tokenizer)]
        if not (least := _least(terms)) <= MAX_TOKENS < TRUSTED_SHARE * sum(terms):
            break
    if least > MAX_TOKENS or _streams_exceed(sizes.keys() - seekable, MAX_TOKENS - least, tokenizer):
        raise too_many(source, tokenizer)


def _least(terms: list[float]) -> float:
    """Returns a lower bound for the expected sum of these random terms, of which neighbours are most alike."""
    error = float(np.sum(np.diff(terms) ** 2.0) / 2) ** 0.5
    return max(min(TRUSTED_SHARE * sum(terms), sum(terms) - STANDARD_ERRORS * error), 0)


def _has_random_access(file: str) -> bool:
    with open_raw(file) as raw:
        return raw.read(4) == b"PAR1" or holds_lines(file, raw)


def _probed(sizes: dict[str, int], probes: int, tokenizer: ChatTokenizer) -> list[float]:
    """Returns the tokens a stored byte at places that are spread over the files. All ranks choose the same."""
    files, ends, densities = list(sizes), np.cumsum([0, *sizes.values()]), []
    places = (np.arange(probes) + np.random.default_rng(0).random(probes)) / probes * ends[-1]
    for index, inside in groupby(places if files else [], lambda place: np.searchsorted(ends, place, "right") - 1):
        file, offsets = files[index], [int(place - ends[index]) for place in inside]
        with open_raw(file) as raw:
            if holds_lines(file, raw):
                parts = (range(offset, min(offset + PROBE_BYTES, sizes[file])) for offset in offsets)
                counts = (sum(_tokens(*found, tokenizer) for found in scan(file, raw, part)) for part in parts)
                densities += [count / PROBE_BYTES for count in counts]
            else:
                shares = [offset / sizes[file] for offset in offsets]
                densities += [tokens / sizes[file] for tokens in _parquet_estimates(file, raw, shares, tokenizer)]
    return densities


def _parquet_estimates(path: str, raw: IO[bytes], shares: list[float], tokenizer: ChatTokenizer) -> Iterator[float]:
    """Yields estimates of the file's tokens, each from the rows that follow that share of all rows."""
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        firsts = np.cumsum([0, *(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))])
        rows = [int(share * firsts[-1]) for share in shares if firsts[-1]]
        for group, inside in groupby(rows, lambda row: int(np.searchsorted(firsts, row, "right")) - 1):
            batches, batch, end = file.iter_batches(256, [group], use_threads=False), None, int(firsts[group])
            for row in inside:
                while batch is None or end <= row:
                    batch = next(batches)
                    end += batch.num_rows
                records = batch.slice(row - end + len(batch), PROBE_ROWS).to_pylist()
                tokens = sum(_tokens(Place(path, row=row + 1), record, tokenizer) for record in records)
                yield tokens / len(records) * firsts[-1]
    except (pyarrow.ArrowException, OSError, ValueError, StopIteration):
        return  # The reader of records explains what is wrong with the file.


def _streams_exceed(files: Iterable[str], limit: float, tokenizer: ChatTokenizer) -> bool:
    """Reads compressed files and arrays, whose start says nothing of the rest, but tokenises only a few records."""
    terms, counted, random, stride = [], 0, np.random.default_rng(0), 1
    for file in sorted(files):
        with open_raw(file) as raw:
            items = _unparsed(file, raw)
            # Each record is taken with a chance of one in `stride`, and stands for that many.
            while item := next(islice(items, random.geometric(1 / stride) - 1, None), None):
                found = scan(file, io.BytesIO(item)) if isinstance(item, bytes) else [item]
                counted += (tokens := sum(_tokens(place, record, tokenizer) for place, record in found))
                terms.append(stride * tokens)
                if sum(terms) > limit and len(terms) >= PROBES[0] and _least(terms) > limit:
                    return True
                mean = max(counted / len(terms), 1)
                stride = int(np.clip(MAX_TOKENS / STREAM_PROBES / mean, 1, LONGEST_STRIDE))
    return False


def _unparsed(file: str, raw: IO[bytes]) -> Iterator[bytes] | Scan:
    """Yields the lines of JSON Lines as they are, which is several times faster, and the records of any other file."""
    encoding, head = peek(raw)
    if encoding == "utf-8" and head.startswith('{"'):
        lines = iter(partial(unpacked(raw).readline, MAX_RECORD_CHARACTERS), b"")
        return (line if line.startswith(b'{"') else b" " for line in lines)  # Any other line counts as empty.
    return scan(file, raw)


def _tokens(place: Place, record: dict[str, Any] | Broken, tokenizer: ChatTokenizer) -> int:
    try:
        return sum(len(document.ids) for document in documents_of(place, record, tokenizer) or [])
    except BadRecord:
        return 0
