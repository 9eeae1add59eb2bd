"""Opens and checks an entry of `data.train` or `data.valid`, and selects its corpus."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from ..config.data import DataConfig, Source
from ..config.schema import Config, TokenizerSource
from .boundaries import Boundaries, Reading, describe
from .chat_sources import ChatSources, OpenedChats
from .chats import holds_conversations
from .checksums import CHECKSUMS
from .corpus import Corpus, Kind
from .documents import Kinds, data_files
from .files import INDEXED, STDLIB, find_files, not_for_training, prefixes_in, stdlib_files
from .indexed import IndexedShard
from .integrity import StartUpReader, Version
from .megatron_order import split_points
from .plugin import DataSource, Encode, PluginShard
from .position import Position
from .prepared import CONVERSATIONS, RECORD, Prepared, UsedTokenizer, checked_records
from .provenance import Ends, Provenance
from .shards import LongDocuments, MemoryShard, Shard, ShardSlice, held_out_from
from .streams import open_local
from .text import check_stored_size, read_texts
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from ..checkpoint.team import Team

# These decide the fingerprints that checkpoints store.
WHOLE_TOKENS = 2**24  # A source up to this size is read whole at start-up.
CHUNK_TOKENS = 2**20
PROBES, PROBE_TOKENS = 32, 1024  # A larger source is read at this many places, and at both ends of each shard.

Name = tuple[str, str]  # This is an entry's type and what it reads, since a path may be spelled like a plugin's source.


@dataclass(frozen=True)
class Content:
    """Holds all that an entry's files have, before `data.valid_share` and `min_tokens` select from it."""

    kind: Kind
    shards: Sequence[Shard]
    fingerprint: str
    reading: Reading
    notes: list[str]
    ends: Sequence[Ends | Boundaries | None]
    records: dict[str, Prepared] = field(default_factory=dict)
    version: Version | None = None


class Sources:
    """Opens the entries of one config. Those that an `earlier` position knows are read as they were then.

    Training always has a position, if only an empty one. An evaluation has none.
    """

    def __init__(
        self, data: DataConfig, tokenizer: TokenizerSource | None, vocabulary: Vocabulary, earlier: Position | None
    ) -> None:
        self._data, self._tokenizer, self._vocabulary = data, tokenizer, vocabulary
        self._provenance, self._reader = Provenance(data, tokenizer), StartUpReader()
        self.chats = ChatSources(data, tokenizer, vocabulary, self._provenance)
        self._trains, known = bool(earlier), earlier.sources if earlier else []
        self._known = {old.path.partition(" (min_tokens=")[0]: old for old in known}
        self._earlier_readings = list(dict.fromkeys(old.reading for old in known))
        self._fingerprints = {old.fingerprint for old in known}
        self.validation = Reading.of(data)
        """Says how `data.valid` is read."""
        self._files = cache(source_files)  # A path may stand twice: whole, and for its long documents.
        self._contents: dict[tuple[Name, Reading], Content] = {}
        self._training: dict[Name, Content] = {}
        self._used: dict[Name, Content] = {}  # These have a share of the samples.
        self._trained: list[dict[str, int]] = []  # For each entry, it maps a file to the end of its training tokens.

    @property
    def has_conversations(self) -> bool:
        return any(content.kind == "conversations" for content in self._used.values())

    @property
    def has_conversations_of_format_1(self) -> bool:
        return any(content.kind == "conversations" and content.reading.format_1 for content in self._used.values())

    @property
    def document_ends(self) -> list[Ends]:
        """Lists each BOS and EOS that the training documents are known to have, in the order of `data.train`."""
        return list(dict.fromkeys(Ends(*ends) for content in self._used.values() for ends in content.ends if ends))

    @property
    def prepared_with(self) -> list[tuple[str, UsedTokenizer]]:
        """Lists each prefix of prepared training data, with what its record says of the tokenizer."""
        return [(prefix, record.tokenizer) for it in self._used.values() for prefix, record in it.records.items()]

    def prepared_tokenizer(self) -> TokenizerSource | None:
        """Finds the tokenizer of the prepared training data, if it is in reach."""
        found = (self._provenance.tokenizer_of(prefix, used) for prefix, used in self.prepared_with)
        return next(filter(None, found), None)

    def check_ranks_agree(self, team: "Team") -> None:
        """All ranks call it once their sources are open. Each has run the plugins' code by itself."""
        if own := [[it.shards[0].path, it.fingerprint] for it in self._contents.values() if it.kind == "plugin"]:
            first = team.lead(lambda: own)
            team.each(lambda: _refuse_differences(own, first, team.rank))

    def for_training(self, entry: Source) -> Corpus:
        content = self._training_content(entry)
        slices, corpus = self._select(entry, content, "data.train", held_out=False)
        if entry.weight != 0:
            self._trained.append({os.path.realpath(part.shard.path): part.size for part in slices})
            self._used[entry.type, entry.data_name()] = content
        return corpus

    def for_validation(self, entry: Source, held_out: bool = False) -> Corpus:
        """Opens an entry of `data.valid`, or what is `held_out` of one of `data.train`."""
        key = "data.train" if held_out else "data.valid"
        content = self._training_content(entry) if held_out else self._read(entry, key, self.validation)
        slices, corpus = self._select(entry, content, key, held_out)
        return replace(corpus, notes=[*corpus.notes, *self._overlaps(entry, slices, content.reading)])

    def _overlaps(self, entry: Source, slices: list[ShardSlice], reading: Reading) -> Iterator[str]:
        """Naming the same files in both keys is deliberate, and gets a warning. A partial overlap is a mistake."""
        files = {os.path.realpath(part.shard.path): part for part in slices}
        for ends in self._trained:
            if shared := [it.shard.path for file, it in files.items() if it.size and it.start < ends.get(file, 0)]:
                fault = f"{entry.entry_name()} is validated on tokens of {shared[0]} that data.train has too."
                if files.keys() == ends.keys():
                    yield f"warning: {fault}"
                else:
                    way_out = "Leave that file out of one with a glob, or, if it is meant, name it by itself in both."
                    yield self._refuse_or_warn(f"{fault} {way_out}", reading.format_1)

    def _refuse_or_warn(self, fault: str, format_1: bool) -> str:
        """A run that began in `format_1` must keep its tokens, and an evaluation changes no weights."""
        if self._trains and not format_1:
            raise Refusal(fault)
        return f"warning: {fault}"

    def _training_content(self, entry: Source) -> Content:
        if (name := (entry.type, entry.data_name())) not in self._training:
            reading, fault = self._reading(entry), not_for_training(self._files_of(entry, "data.train"))
            notes = [self._refuse_or_warn(fault, reading.format_1)] if fault else []
            content = self._read(entry, "data.train", reading)
            self._training[name] = replace(content, notes=[*content.notes, *notes])
        return self._training[name]

    def _reading(self, entry: Source) -> Reading:
        """A source may have moved, so it is read in each of the checkpoint's ways until it gives tokens known there."""
        data, old, files = self._data, self._known.get(entry.data_name()), self._files_of(entry, "data.train")
        readings = [reading.under(data) for reading in ([old.reading] if old else []) + self._earlier_readings]
        if prefixes_in(files):
            return readings[0] if readings else Reading.of(data)
        for reading in dict.fromkeys(readings):
            with suppress(Refusal):  # A new source need not be readable in an earlier way.
                content = self._read(entry, "data.train", reading)
                if self._select(entry, content, "data.train", held_out=False)[1].fingerprint in self._fingerprints:
                    return reading
        # At another length, other conversations fit, which makes it a new source.
        is_new = not old or (old.order.seq_len != data.seq_len and holds_conversations(files))
        return Reading.of(data) if is_new else readings[0]

    def _files_of(self, entry: Source, key: str) -> list[str]:
        return [] if isinstance(entry, DataSource) else self._files(entry.path, key)

    def _select(self, entry: Source, content: Content, key: str, held_out: bool) -> tuple[list[ShardSlice], Corpus]:
        data, shards, fingerprint, notes = self._data, content.shards, content.fingerprint, content.notes
        cuts = [shard.size for shard in shards]
        if share := data.valid_share if key == "data.train" else 0:
            cuts = self._cuts(entry.data_name(), shards, share)
        slices = [
            ShardSlice(shard, cut, shard.size) if held_out else ShardSlice(shard, 0, cut)
            for shard, cut in zip(shards, cuts, strict=True)
        ]
        if share or entry.min_tokens:
            fingerprint = xxhash.xxh3_128_hexdigest(f"{fingerprint} {sum(cuts)} {entry.min_tokens}".encode())
        if share:
            held = sum(shard.size for shard in shards) - sum(cuts)
            notes = [*notes, f"{entry.data_name()}: {held:,} tokens are held out for validation"]
        parts = slices
        if entry.min_tokens:
            parts = [LongDocuments(run, entry.min_tokens) for part in slices for run in part.runs()]
        corpus = Corpus(
            entry.entry_name(),
            parts,
            self._vocabulary,
            content.reading,
            fingerprint,
            notes=notes,
            version=content.version,
            packed=data.pack or content.kind == "conversations",
            kind=content.kind,
        )
        if not corpus.size:
            raise Refusal(
                f"{key}: {entry.data_name()} has no {'held-out ' * held_out}document of "
                f"min_tokens={entry.min_tokens:,} or more. Lower that{', or raise data.valid_share' * held_out}."
            )
        return slices, corpus

    def _cuts(self, path: str, shards: Sequence[Shard], share: float) -> list[int]:
        cuts = split_points(path, shards, share) if self._data.megatron_order else held_out_from(shards, share)
        if not 0 < sum(cuts) < sum(shard.size for shard in shards):
            raise Refusal(
                f"data.valid_share={share} holds out whole documents, and {path} has too few to share: "
                f"{sum(shard.documents for shard in shards):,}. Give it more, or use data.valid instead."
            )
        return cuts

    def _read(self, entry: Source, key: str, reading: Reading) -> Content:
        name, files = entry.data_name(), self._files_of(entry, key)
        if isinstance(entry, DataSource):
            read = partial(self._open_plugin, entry)
        elif prefixes_in(files):
            read = partial(self._open_indexed, name, files)
        elif holds_conversations(files):
            read = partial(self._read_chats, name, files)
        else:
            check_stored_size(name, files)
            read, reading = partial(self._read_texts, name, files), reading.resolved(self._provenance.tokenizer())
        if (known_as := ((entry.type, name), reading)) not in self._contents:
            content = read(reading)
            if not any(shard.size for shard in content.shards):
                raise Refusal(f"{key}: {name} is empty: it has no tokens. Name a source that has some.")
            self._contents[known_as] = content
        return self._contents[known_as]

    def _open_plugin(self, entry: DataSource, reading: Reading) -> Content:
        name, encode = entry.data_name(), Encode(self._provenance.tokenizer, reading)
        shard = PluginShard(name, entry, encode, self._vocabulary)
        notes = self._boundary_notes(name, encode.boundaries, "the plugin")
        if shard.is_sampled:
            notes.append(f"{name}: a resume compares its keys, its documents' lengths and a few documents, not all")
        if encode.boundaries:
            reading = reading.resolved(self._provenance.tokenizer())
        return Content("plugin", [shard], shard.fingerprint, reading, notes, [encode.boundaries])

    def _open_indexed(self, path: str, files: list[str], reading: Reading) -> Content:
        prefixes = prefixes_in(files)
        records = checked_records(path, prefixes)
        unused = [file for file in files if not file.endswith((*INDEXED, RECORD, CHECKSUMS, CONVERSATIONS))]
        ignored = [f"{path}: only .bin/.idx pairs are read, not {len(unused):,} like {unused[0]}"] if unused else []
        if any(record.conversations for record in records.values()):
            content = self._open_chats(path, [*map(IndexedShard, prefixes)], records, reading)
            return replace(content, notes=content.notes + ignored)
        shards = [shard for shard in map(IndexedShard, prefixes) if shard.size]
        uncovered = self._reader.cover(path, shards)
        ends, notes = self._provenance.check(path, shards, records, self._vocabulary)
        version = Version.of(shards) if sum(shard.size for shard in shards) > WHOLE_TOKENS else None
        fingerprint = _fingerprint(shards, self._vocabulary)
        return Content("tokens", shards, fingerprint, reading, notes + ignored + uncovered, ends, records, version)

    def _read_texts(self, path: str, files: list[str], reading: Reading) -> Content:
        tokenizer, format_1 = self._provenance.tokenizer(), reading.format_1
        boundaries = reading.boundaries(tokenizer)
        notes = [f"{path}: {describe(tokenizer, *boundaries)}" + ", as when the run began" * format_1]
        if fault := Kinds.of((file, open_local) for file in files).stray:
            notes.append(self._refuse_or_warn(fault, format_1))
        shards = read_texts(path, files, tokenizer, boundaries, format_1)
        return Content("text", shards, _fingerprint(shards, self._vocabulary), reading, notes, [boundaries])

    def _read_chats(self, path: str, files: list[str], reading: Reading) -> Content:
        chats = self.chats.raw(path, files, reading)
        notes = self._boundary_notes(path, chats.boundaries, "the chat template")
        return self._chat_content(chats, reading, notes, [chats.boundaries])

    def _open_chats(
        self, path: str, shards: list[IndexedShard], records: dict[str, Prepared], reading: Reading
    ) -> Content:
        filled = [shard for shard in shards if shard.size]
        self._reader.cover(path, filled)
        ends, notes = self._provenance.check(path, filled, records, self._vocabulary)
        chats = self.chats.stored(path, shards, records)
        notes += [] if ends else self._boundary_notes(path, None, "the chat template")
        content = self._chat_content(chats, reading.model_copy(update={"format_1": False}), notes, ends)
        version = Version.of(filled) if chats.whole.size > WHOLE_TOKENS else None
        return replace(content, records=records, version=version)

    def _chat_content(
        self, chats: OpenedChats, reading: Reading, notes: list[str], ends: Sequence[Ends | Boundaries | None]
    ) -> Content:
        notes = chats.notes + notes
        if chats.unlearnable_end:
            notes.append(self._refuse_or_warn(chats.unlearnable_end, reading.format_1))
        fingerprint = _fingerprint([chats.whole], self._vocabulary)
        return Content("conversations", chats.shards, fingerprint, reading, notes, ends)

    def _boundary_notes(self, name: str, boundaries: Boundaries | None, writer: str) -> list[str]:
        if boundaries:
            return [f"{name}: {describe(self._provenance.tokenizer(), *boundaries)}"]
        keys = " and ".join(f"data.{key}" for key in Ends._fields if self._data.is_explicit(key))
        return [f"{name}: {writer} writes its special tokens, not {keys}"] if keys else []


def open_sources(config: Config, earlier: Position | None = None, resumes: bool = False) -> Sources:
    evaluated = config.eval.weights if config.eval.weights != "init" else None
    vocabulary = Vocabulary(config.model, config.lora.rank > 0, config.run.dir if resumes else evaluated)
    return Sources(config.data, config.tokenizer, vocabulary, earlier)


def _refuse_differences(own: list[list[str]], first: list[list[str]], rank: int) -> None:
    if differing := [name for name, fingerprint in own if [name, fingerprint] not in first]:
        raise Refusal(
            f"{differing[0]} gives other documents on rank {rank} than on rank 0. Make them depend on their index and "
            "the source's keys alone: not on the rank, on hash() or on the order of a set or a folder."
        )


def source_files(path: str, key: str) -> list[str]:
    if not path:
        raise Refusal(f"{key} lacks a path. Name a Megatron prefix, a text file, a folder or `{STDLIB}`.")
    files = stdlib_files() if path == STDLIB else find_files(path, key)
    return files if prefixes_in(files) else data_files(files)


def _fingerprint(shards: Sequence[Shard], vocabulary: Vocabulary) -> str:
    """Checks as much as start-up can afford, and returns a digest of what was seen."""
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
        masks = []
        for start in starts:
            stop = min(start + length, shard.size)
            _, bounds = shard.bounds(start, stop)
            ids, learned = shard.read(start, stop, vocabulary)
            digest.update(ids.astype("<u4").tobytes())
            digest.update(bounds.astype("<i8").tobytes())
            if isinstance(learned, np.ndarray):
                masks.append(learned)
        for mask in masks:
            digest.update(mask.tobytes())
    return digest.hexdigest()
