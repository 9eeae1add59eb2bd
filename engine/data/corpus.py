"""One source: its shards laid end to end as one run of tokens."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from .files import INDEXED, STDLIB, find_files, stdlib_files
from .indexed import IndexedShard
from .text import TextShard, read_texts
from .tokenizer import Tokenizer

Shard = IndexedShard | TextShard

# These decide the fingerprints that checkpoints store.
WHOLE_TOKENS = 2**24  # a source up to this size is read whole at start-up
CHUNK_TOKENS = 2**20
PROBES, PROBE_TOKENS = 32, 1024  # of a larger one, this many places and both ends of each shard


@dataclass(frozen=True)
class Sample:
    tokens: np.ndarray
    """int64, `seq_len + 1` ids: the inputs and, one further on, their targets."""
    document_starts: np.ndarray
    """int64, ascending and distinct: the offsets in `1..seq_len` at which a new document begins."""


@dataclass(frozen=True)
class DocumentSpan:
    """Tokens `[start, stop)` of document number `document` in `file`, which belongs to the entry `source`."""

    source: str
    file: str
    document: int
    start: int
    stop: int


class Corpus:
    def __init__(self, source: str, vocab_size: int, get_tokenizer: Callable[[], Tokenizer]) -> None:
        files = stdlib_files() if source == STDLIB else find_files(source)
        prefixes = dict.fromkeys(file[:-4] for file in files if file.endswith(INDEXED))
        others = [file for file in files if not file.endswith(INDEXED)]
        shards: Sequence[Shard] = [*map(IndexedShard, prefixes)] or read_texts(source, others, get_tokenizer)
        self.source = source
        self.unused_files = others if prefixes else []
        self._vocab_size = vocab_size
        self._shards = [shard for shard in shards if shard.size]
        self._starts = [0, *accumulate(shard.size for shard in self._shards)]
        self.size, self.documents = self._starts[-1], sum(shard.documents for shard in shards)
        if not self.size:
            raise Refusal(f"data.train: {source} is empty: it has no tokens. Name a source that has some.")
        self.fingerprint = self._survey()

    def sample(self, start: int, stop: int) -> Sample:
        tokens, heads, filled = [], [], 0
        for shard, low, high in self._pieces(start, stop):
            ids, _, bounds = self._read(shard, low, high)
            tokens.append(ids)
            heads.append(bounds[:-1] - low + filled)
            filled += high - low
        starts = np.unique(np.concatenate(heads))
        return Sample(np.concatenate(tokens), starts[(starts > 0) & (starts < filled)])

    def spans(self, start: int, stop: int) -> list[DocumentSpan]:
        spans = []
        for shard, low, high in self._pieces(start, stop):
            _, first, bounds = shard.read(low, high)
            spans += [
                DocumentSpan(self.source, shard.path, document, max(head, low) - head, min(end, high) - head)
                for document, (head, end) in enumerate(pairwise(bounds.tolist()), first)
                if head < end
            ]
        return spans

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
        index = bisect_right(self._starts, start) - 1
        while (offset := self._starts[index]) < stop:
            shard = self._shards[index]
            yield shard, max(start - offset, 0), min(stop - offset, shard.size)
            index += 1

    def _read(self, shard: Shard, start: int, stop: int) -> tuple[np.ndarray, int, np.ndarray]:
        tokens, first, bounds = shard.read(start, stop)
        if tokens.min() < 0 or tokens.max() >= self._vocab_size:
            at = int(np.argmax((tokens < 0) | (tokens >= self._vocab_size)))
            raise Refusal(
                f"{shard.path} has token id {tokens[at]} at token {start + at}, outside the vocabulary of "
                f"model.vocab_size={self._vocab_size}. Tokenise the data with the model's tokenizer, "
                + ("or restore the file if it is damaged." if tokens[at] < 0 else "or raise model.vocab_size.")
            )
        return tokens, first, bounds

    def _survey(self) -> str:
        """Check as much as start-up can afford, and return a digest of what was seen."""
        digest = xxhash.xxh3_128()
        for shard in self._shards:
            digest.update(np.array([shard.size, shard.documents], "<i8").tobytes())
            if self.size <= WHOLE_TOKENS and isinstance(shard, IndexedShard):
                shard.check_whole_index()
            if self.size <= WHOLE_TOKENS or isinstance(shard, TextShard):
                starts, length = range(0, shard.size, CHUNK_TOKENS), CHUNK_TOKENS
            else:
                gaps, last = 1 + PROBES * shard.size // self.size, max(shard.size - PROBE_TOKENS, 0)
                starts, length = [last * probe // gaps for probe in range(gaps + 1)], PROBE_TOKENS
            for start in starts:
                tokens, _, bounds = self._read(shard, start, min(start + length, shard.size))
                digest.update(tokens.astype("<u4").tobytes())
                digest.update(bounds.astype("<i8").tobytes())
        return digest.hexdigest()
