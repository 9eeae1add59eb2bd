"""Checks as much of a source as start-up can afford, and digests what was seen. Checkpoints store the digest."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from .division import Division
from .indexed import IndexedShard
from .shards import MemoryShard, Shard
from .vocabulary import Vocabulary

WHOLE_TOKENS = 2**24  # A source up to this size is read whole at start-up.
CHUNK_TOKENS = 2**20
PROBES, PROBE_TOKENS = 32, 1024  # A larger source is read at this many places, and at both ends of each shard.
SOURCES_AT_ONCE = 4  # A thread that reads a source whole may hold all of it.


class _Probe(NamedTuple):
    source: int
    shard: IndexedShard
    span: range
    is_first: bool


def is_read_whole(shards: Sequence[Shard]) -> bool:
    return sum(shard.size for shard in shards) <= WHOLE_TOKENS


def fingerprint(shards: Sequence[Shard], vocabulary: Vocabulary) -> str:
    digest, size = xxhash.xxh3_128(), sum(shard.size for shard in shards)
    for shard in shards:
        for seen in _seen_of_shard(shard, size, vocabulary):
            digest.update(seen)
    return digest.hexdigest()


def fingerprints(sources: Sequence[Sequence[IndexedShard]], vocabulary: Vocabulary, division: Division) -> list[str]:
    """Returns each source's `fingerprint`. All ranks call it together, and each place is read by one of them."""

    def of_small(number: int) -> str:
        shards, size = sources[number], sum(shard.size for shard in sources[number])
        seen = division.alone(lambda shard: b"".join(_seen_of_shard(shard, size, vocabulary)), shards)
        return xxhash.xxh3_128_hexdigest(b"".join(seen))

    def read(probe: _Probe) -> bytes:
        return _sizes(probe.shard) * probe.is_first + _seen(probe.shard, probe.span, vocabulary)[0]

    small = [number for number, shards in enumerate(sources) if is_read_whole(shards)]
    found = dict(zip(small, division.map(of_small, small, min(division.threads, SOURCES_AT_ONCE)), strict=True))
    digests = {number: xxhash.xxh3_128() for number in range(len(sources)) if number not in found}
    probes = [probe for number in digests for probe in _probes(number, sources[number])]
    owners = (probe.source for probe in probes)
    for gathered in division.gather(read, probes):
        for seen in gathered:
            digests[next(owners)].update(seen)
    found |= division.lead(lambda: {number: digest.hexdigest() for number, digest in digests.items()})
    return [found[number] for number in range(len(sources))]


def _probes(number: int, shards: Sequence[IndexedShard]) -> Iterator[_Probe]:
    size = sum(shard.size for shard in shards)
    for shard in shards:
        yield from (_Probe(number, shard, span, not at) for at, span in enumerate(_spans(shard, size)))


def _spans(shard: Shard, source_size: int) -> list[range]:
    if source_size <= WHOLE_TOKENS or isinstance(shard, MemoryShard):
        starts, length = range(0, shard.size, CHUNK_TOKENS), CHUNK_TOKENS
    else:
        gaps, last = 1 + PROBES * shard.size // source_size, max(shard.size - PROBE_TOKENS, 0)
        starts, length = [last * probe // gaps for probe in range(gaps + 1)], PROBE_TOKENS
    return [range(start, min(start + length, shard.size)) for start in starts]


def _seen_of_shard(shard: Shard, source_size: int, vocabulary: Vocabulary) -> Iterator[bytes]:
    if source_size <= WHOLE_TOKENS and isinstance(shard, IndexedShard):
        shard.check_whole_index()
    yield _sizes(shard)
    masks = []
    for span in _spans(shard, source_size):
        content, mask = _seen(shard, span, vocabulary)
        yield content
        masks.append(mask)
    yield from masks


def _sizes(shard: Shard) -> bytes:
    return np.array([shard.size, shard.documents], "<i8").tobytes()


def _seen(shard: Shard, span: range, vocabulary: Vocabulary) -> tuple[bytes, bytes]:
    """Returns the ids with their documents' bounds, and the mask if there is one."""
    _, bounds = shard.bounds(span.start, span.stop)
    ids, learned = shard.read(span.start, span.stop, vocabulary)
    mask = learned.tobytes() if isinstance(learned, np.ndarray) else b""
    return ids.astype("<u4").tobytes() + bounds.astype("<i8").tobytes(), mask
