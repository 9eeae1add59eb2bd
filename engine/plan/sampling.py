"""Draws some samples' document lengths from `data.train`. The reading is seeded, bounded, and needs no tokenizer."""

import os
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ...parallel_state.errors import Refusal
from ...parallel_state.layout import even_parts
from ..config.data import FILES, Source
from ..config.schema import Config
from ..data.chat.fields import parse_record
from ..data.chat.formats import BadRecord, Chat
from ..data.chat.raw import holds_conversations
from ..data.documents import holds_records
from ..data.files import prefixes_in, source_files
from ..data.indexed import IndexedShard, stamps_of
from ..data.listing import Listing
from ..data.packing import best_fit
from ..data.prepared import read_record
from ..data.records import Broken, Scan, holds_lines, scan
from ..data.streams import open_raw
from ..storage.threads import concurrently
from .documents import Documents

SAMPLES, PROBES = 256, 32  # So many samples are drawn, from so many places in the data.
PROBE_TOKENS, MOST_TOKENS = 2**20, 2**26  # An index is read for this many tokens at one place, and at all.
MIN_TOKENS_FACTOR = 8  # With `min_tokens` it is read this many times as far, since most documents drop out.
MOST_BYTES, RECORD_BYTES = 2**22, 64  # Records are read for this much text, and each counts for at least this.
BYTES_A_TOKEN = 4
TURN_TOKENS = 4  # A chat template adds about this many to each message.


class _Pool(NamedTuple):
    """Some of a source's documents, in the order of its files."""

    lengths: np.ndarray
    source_tokens: float
    is_guessed: bool = False  # The lengths come from bytes of text.
    learned_share: float | None = None  # Only conversations have one.


class _Draw(NamedTuple):
    lengths: np.ndarray
    targets: float


def sample_documents(config: Config) -> Documents:
    """Data that cannot be read is no error here: a job is often planned on another machine."""
    data = config.data
    if not data.train:
        return Documents.whole(data.seq_len, "data.train is not set")
    if not (data.document_mask or data.pack):
        return Documents.whole(data.seq_len, "data.document_mask is false")
    if plugin := next((entry for entry in data.train if entry.type != FILES), None):
        return Documents.whole(data.seq_len, f"{plugin.data_name()} is a plugin's source, which a plan does not run")
    try:
        return _Sampler(config).blend()
    except (Refusal, OSError) as error:
        return Documents.whole(
            data.seq_len, f"the data could not be sampled ({str(error).partition('. ')[0].rstrip('.')})"
        )


class _Sampler:
    def __init__(self, config: Config) -> None:
        self._data, self._random = config.data, np.random.default_rng(config.train.seed)
        self._bytes_a_token = 1 if config.tokenizer and config.tokenizer.name == "bytes" else BYTES_A_TOKEN
        self._probes, self._listing = max(1, PROBES // len(config.data.train)), Listing()

    def blend(self) -> Documents:
        data = self._data
        pool = cache(lambda i: self._pool(data.train[i]))  # Of a large blend, few sources are drawn from.
        shares = [pool(i).source_tokens if each.weight is None else each.weight for i, each in enumerate(data.train)]
        count = int(np.clip(MOST_TOKENS // data.seq_len, 2, SAMPLES))
        counts = np.bincount([source for source, _ in self._spaced(shares, count)]).tolist()
        draws = [draw for i, wanted in enumerate(counts) if wanted for draw in self._draws(pool(i), wanted)]
        draws = [draws[i] for i in self._random.permutation(count)]
        documents = sum(len(draw.lengths) for draw in draws) / count
        target_share = sum(draw.targets for draw in draws) / count / data.seq_len
        origin = f"{count} samples of data.train have {documents:,.1f} documents each, and {target_share:.0%} targets"
        if (padding := 1 - sum(draw.lengths.sum() for draw in draws) / count / data.seq_len) > 0.1:
            origin += f"; {padding:.0%} of them is padding"
        if self._bytes_a_token > 1 and any(wanted and pool(i).is_guessed for i, wanted in enumerate(counts)):
            origin += f"; text is counted at {BYTES_A_TOKEN} bytes a token"
        return Documents([draw.lengths for draw in draws], target_share, origin)

    def _spaced(self, sizes: list[float] | list[int], count: int) -> list[tuple[int, float]]:
        """Returns evenly spaced places in parts that lie end to end: each one's part, and its share of the way in."""
        ends = np.cumsum(sizes, dtype=float)
        if not ends[-1:].any():
            raise Refusal("data.train is empty")
        places = (np.arange(count) + self._random.random()) * ends[-1] / count
        parts = np.searchsorted(ends, places, side="right").tolist()
        return [(part, 1 - (ends[part] - place) / sizes[part]) for part, place in zip(parts, places, strict=True)]

    def _draws(self, pool: _Pool, count: int) -> list[_Draw]:
        """A pool with too few samples gives some twice."""
        packs = self._data.pack or pool.learned_share is not None
        samples = self._packed(pool.lengths, count) if packs else self._windows(pool.lengths, count)
        draws = []
        for sample in (samples[i] for i in np.resize(self._random.permutation(len(samples)), count)):
            lengths = sample if self._data.document_mask else sample.sum(keepdims=True)
            targets = lengths.sum() - len(lengths) + 1
            draws.append(_Draw(lengths, targets if pool.learned_share is None else pool.learned_share * lengths.sum()))
        return draws

    def _windows(self, lengths: np.ndarray, count: int) -> list[np.ndarray]:
        seq_len = self._data.seq_len
        ends = np.cumsum(np.tile(lengths, -(-seq_len // lengths.sum())))
        starts = seq_len * self._random.permutation(ends[-1] // seq_len)[:count]
        inside = np.searchsorted(ends, starts, side="right"), np.searchsorted(ends, starts + seq_len)
        return [np.diff([start, *ends[a:b], start + seq_len]) for start, a, b in zip(starts, *inside, strict=True)]

    def _packed(self, lengths: np.ndarray, count: int) -> list[np.ndarray]:
        """A sample has room for one more token than `seq_len`, which is only a target."""
        seq_len = self._data.seq_len
        whole, rests = np.divmod(lengths - 1, seq_len)
        pieces = self._random.permutation(np.r_[np.full(whole.sum(), seq_len), rests[rests > 0]] + 1)
        pieces = pieces[: np.searchsorted(np.cumsum(pieces), count * seq_len) + 1]
        bins = best_fit(pieces, seq_len + 1)
        return [np.r_[each[:-1], each[-1] - 1] for each in (pieces[bins == i] for i in range(bins.max() + 1))]

    def _pool(self, entry: Source) -> _Pool:
        files, shortest = source_files(entry.path, "data.train", self._listing), entry.min_tokens or 2
        if prefixes := prefixes_in(files):
            pool, whole_lengths = self._indexed(prefixes, MIN_TOKENS_FACTOR if entry.min_tokens else 1)
        else:
            with open_raw(files[0]) as raw:
                has_records = holds_records(files[0], raw)
            pool = self._records(files) if has_records else self._plain_texts(files)
            whole_lengths = pool.lengths
        kept = pool.lengths[(whole_lengths >= shortest) & (pool.lengths >= 2)]
        if not len(kept):
            raise Refusal(f"no document to train on was found in a sample of {entry.entry_name()}")
        return pool._replace(lengths=kept, source_tokens=pool.source_tokens * kept.sum() / pool.lengths.sum())

    def _indexed(self, prefixes: list[str], factor: int) -> tuple[_Pool, np.ndarray]:
        """Returns the documents' parts inside some spans of tokens, and the whole lengths of those documents."""
        seq_len, sizes = self._data.seq_len, [stamps_of(prefix, self._listing)[0].size for prefix in prefixes]
        length = factor * seq_len * max(PROBE_TOKENS // seq_len, 8)
        places = self._spaced(sizes, int(np.clip(factor * MOST_TOKENS // length, 1, self._probes)))
        shares = {number: [share for _, share in inside] for number, inside in groupby(places, lambda it: it[0])}
        shards = concurrently(lambda number: IndexedShard(prefixes[number], self._listing), list(shares))
        spans = [
            (shard, span)
            for shard, inside in zip(shards, shares.values(), strict=True)
            for span in _spans(shard.size, inside, length)
        ]

        def lengths_in(place: tuple[IndexedShard, range]) -> tuple[np.ndarray, np.ndarray]:
            shard, span = place
            bounds = shard.bounds(span.start, span.stop)[1]
            return np.diff(bounds.clip(span.start, span.stop)), np.diff(bounds)

        parts, wholes = zip(*concurrently(lengths_in, spans), strict=True)
        bytes_a_token = sizes[max(shares)] / shards[-1].size
        lengths, wholes, tokens = np.concatenate(parts), np.concatenate(wholes), sum(sizes) / bytes_a_token
        record = read_record(prefixes[max(shares)], self._listing)
        if not (record and record.conversations):
            return _Pool(lengths, tokens), wholes
        # A conversation that is too long is left out, as one that is too short would be.
        pool = _Pool(lengths, tokens, learned_share=record.conversations.learned / shards[-1].size)
        return pool, np.where(wholes > seq_len + 1, 0, wholes)

    def _plain_texts(self, files: list[str]) -> _Pool:
        """Each file is one document."""
        lengths = self._tokens(np.array([os.path.getsize(file) for file in files]))
        return _Pool(lengths, lengths.sum(), is_guessed=True)

    def _records(self, files: list[str]) -> _Pool:
        sizes, are_chats = [os.path.getsize(file) for file in files], holds_conversations(files)
        found: list[tuple[int, int]] = []
        for number, inside in groupby(self._spaced(sizes, self._probes), key=lambda place: place[0]):
            parts = even_parts(range(sizes[number]), len(list(inside)))
            # A record is taken if it begins in a window, so its chance depends on neither its length nor its place.
            windows = [part[: MOST_BYTES // self._probes] for part in parts]
            with open_raw(files[number]) as raw:
                scans = (
                    scan(files[number], raw, span) for span in (windows if holds_lines(files[number], raw) else parts)
                )
                found += [record for records in scans for record in self._measured(records, are_chats)]
        lengths, learned = np.array(found, np.int64).reshape(-1, 2).T
        tokens = max(lengths.sum(), sum(sizes) / self._bytes_a_token)
        return _Pool(lengths, tokens, True, learned.sum() / max(1, lengths.sum()) if are_chats else None)

    def _measured(self, records: Scan, are_chats: bool) -> Iterator[tuple[int, int]]:
        """Yields the tokens of each record that a run would use, and how many of them are learned."""
        bytes_left = MOST_BYTES / self._probes
        for place, record in records:
            turns = [] if isinstance(record, Broken) else _turns(record, not place.line, are_chats)
            tokens = sum(self._tokens(size) + TURN_TOKENS * are_chats for size, _ in turns)
            learned = sum(self._tokens(size) for _, size in turns if size is not None)
            if learned and not (are_chats and tokens > self._data.seq_len + 1):
                yield tokens, learned
            if (bytes_left := bytes_left - max(RECORD_BYTES, sum(size for size, _ in turns))) < 0:
                return

    def _tokens(self, size: Any) -> Any:
        """A text gets one more, which ends it."""
        return size // self._bytes_a_token + 1


def _spans(size: int, shares: list[float], length: int) -> list[range]:
    """Returns a span at each share of the way through a shard, or the whole shard if they would cover it."""
    if size <= length * len(shares):
        return [range(size)]
    return [range(start := int(share * (size - length)), start + length) for share in shares]


def _turns(record: dict[str, Any], is_table: bool, is_chat: bool) -> list[tuple[int, int | None]]:
    """Returns the bytes of each text in a record, and how many are learned, if any. A message's role never is."""
    if not is_chat:
        return [(size := _bytes_in(record.get("text")), size)]
    try:
        chat = parse_record(record, is_table)
    except BadRecord:
        return []
    if not isinstance(chat, Chat):
        return [(_bytes_in(chat.prompt), None), (size := _bytes_in(chat.completion), size)] if chat else []
    turns = [
        (_bytes_in(message), _bytes_in(message) - len(message["role"]) if i in chat.answers else None)
        for i, message in enumerate(chat.messages)
    ]
    return turns + [(_bytes_in(chat.tools), None)] * bool(chat.tools)


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return len(value.encode(errors="replace") if isinstance(value, str) else value if isinstance(value, bytes) else "")
