"""From an entry of `data.train` or `data.valid` to its corpus: opening, checking and selecting."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from ..config.data import Source
from ..config.schema import Config
from .chats import holds_conversations, read_conversations
from .corpus import Corpus, checked_tokens
from .documents import data_files, warnings_about
from .files import INDEXED, STDLIB, find_files, stdlib_files
from .indexed import IndexedShard
from .megatron_order import split_points
from .prepared import RECORD, check_prepared
from .shards import LongDocuments, MemoryShard, Shard, Stretch, held_out_from
from .text import read_texts
from .tokenizer import open_tokenizer

# These decide the fingerprints that checkpoints store.
WHOLE_TOKENS = 2**24  # a source up to this size is read whole at start-up
CHUNK_TOKENS = 2**20
PROBES, PROBE_TOKENS = 32, 1024  # of a larger one, this many places and both ends of each shard


class Sources:
    """Opens the entries of one config."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._get_tokenizer = cache(lambda: open_tokenizer(config))
        self._read = cache(self._read_files)  # a path may stand twice: whole, and for its long documents
        self._trained: dict[str, int] = {}  # by file: where the tokens end that training may take

    def for_training(self, entry: Source) -> Corpus:
        stretches, corpus = self._select(entry, "data.train", held_out=False)
        for stretch in stretches if entry.weight != 0 else []:
            file = os.path.realpath(stretch.shard.path)
            self._trained[file] = max(stretch.size, self._trained.get(file, 0))
        return corpus

    def for_validation(self, entry: Source, held_out: bool = False) -> Corpus:
        """An entry of `data.valid`, or what is `held_out` of one of `data.train`."""
        stretches, corpus = self._select(entry, "data.train" if held_out else "data.valid", held_out)
        for file, start in ((stretch.shard.path, stretch.start) for stretch in stretches if stretch.size):
            if start < self._trained.get(os.path.realpath(file), 0):
                warning = f"warning: {entry.name} is validated on tokens of {file} that data.train has too"
                return replace(corpus, notes=[*corpus.notes, warning])
        return corpus

    def _select(self, entry: Source, key: str, held_out: bool) -> tuple[list[Stretch], Corpus]:
        data, (shards, fingerprint, notes) = self._config.data, self._read(entry.path, key)
        cuts = [shard.size for shard in shards]
        if share := data.valid_share if key == "data.train" else 0:
            cuts = self._cuts(entry.path, shards, share)
        stretches = [
            Stretch(shard, cut, shard.size) if held_out else Stretch(shard, 0, cut)
            for shard, cut in zip(shards, cuts, strict=True)
        ]
        if share or entry.min_tokens:
            fingerprint = xxhash.xxh3_128_hexdigest(f"{fingerprint} {sum(cuts)} {entry.min_tokens}".encode())
        if share:
            held = sum(shard.size for shard in shards) - sum(cuts)
            notes = [*notes, f"{entry.path}: {held:,} tokens are held out for validation"]
        parts = stretches
        if entry.min_tokens:
            parts = [LongDocuments(run, entry.min_tokens) for stretch in stretches for run in stretch.runs()]
        chats = any(isinstance(shard, MemoryShard) and shard.learned is not None for shard in shards)
        corpus = Corpus(entry.name, parts, self._config.model.vocab_size, fingerprint, data.pack or chats, notes, chats)
        if not corpus.size:
            raise Refusal(
                f"{key}: {entry.path} has no {'held-out ' * held_out}document of min_tokens={entry.min_tokens:,} or "
                f"more. Lower that{', or raise data.valid_share' * held_out}."
            )
        return stretches, corpus

    def _cuts(self, path: str, shards: Sequence[Shard], share: float) -> list[int]:
        cuts = split_points(path, shards, share) if self._config.data.megatron_order else held_out_from(shards, share)
        if not 0 < sum(cuts) < sum(shard.size for shard in shards):
            raise Refusal(
                f"data.valid_share={share} holds out whole documents, and {path} has too few to share: "
                f"{sum(shard.documents for shard in shards):,}. Give it more, or use data.valid instead."
            )
        return cuts

    def _read_files(self, path: str, key: str) -> tuple[list[Shard], str, list[str]]:
        """The shards that have tokens, their fingerprint, and lines for the start of the run."""
        if not path:
            raise Refusal(f"{key} lacks a path. Name a Megatron prefix, a text file, a folder or `{STDLIB}`.")
        config, files, notes = self._config, stdlib_files() if path == STDLIB else find_files(path, key), []
        shards: Sequence[Shard]
        if prefixes := list(dict.fromkeys(file[:-4] for file in files if file.endswith(INDEXED))):
            check_prepared(path, prefixes, config)
            shards = [*map(IndexedShard, prefixes)]
            if unused := [file for file in files if not file.endswith((*INDEXED, RECORD))]:
                notes = [f"{path}: only .bin/.idx pairs are read, not {len(unused):,} like {unused[0]}"]
        elif holds_conversations(files := data_files(files)):
            if not config.data.document_mask:
                raise Refusal(
                    f"{key}: {path} holds conversations, which are packed and must not see each other, but "
                    "data.document_mask is false. Set it to true."
                )
            chats = read_conversations(path, files, config)
            shards, notes = [MemoryShard(path, chats.tokens, chats.bounds, chats.learned, chats.origins)], chats.notes
        else:
            shards, notes = read_texts(path, files, self._get_tokenizer), warnings_about(files)
        shards = [shard for shard in shards if shard.size]
        if not shards:
            raise Refusal(f"{key}: {path} is empty: it has no tokens. Name a source that has some.")
        return shards, _survey(shards, config.model.vocab_size), notes


def _survey(shards: Sequence[Shard], vocab_size: int) -> str:
    """Check as much as start-up can afford, and return a digest of what was seen."""
    digest, size = xxhash.xxh3_128(), sum(shard.size for shard in shards)
    for shard in shards:
        digest.update(np.array([shard.size, shard.documents], "<i8").tobytes())
        if size <= WHOLE_TOKENS and isinstance(shard, IndexedShard):
            shard.check_whole_index()
        if size <= WHOLE_TOKENS or isinstance(shard, MemoryShard):
            starts, length = range(0, shard.size, CHUNK_TOKENS), CHUNK_TOKENS
        else:
            gaps, last = 1 + PROBES * shard.size // size, max(shard.size - PROBE_TOKENS, 0)
            starts, length = [last * probe // gaps for probe in range(gaps + 1)], PROBE_TOKENS
        for start in starts:
            stop = min(start + length, shard.size)
            _, bounds = shard.bounds(start, stop)
            digest.update(checked_tokens(shard, start, stop, vocab_size).astype("<u4").tobytes())
            digest.update(bounds.astype("<i8").tobytes())
        if isinstance(shard, MemoryShard) and shard.learned is not None:
            digest.update(shard.learned.tobytes())
    return digest.hexdigest()
