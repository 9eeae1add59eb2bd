"""Opens and checks an entry of `data.train` or `data.valid`, and selects its corpus."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import xxhash

from ...parallel_state.errors import Refusal
from ..config.data import FILES, DataConfig, Source
from ..config.schema import Config, TokenizerSource
from ..storage.threads import reading_threads
from .boundaries import Boundaries, Reading, describe
from .chat.raw import holds_conversations
from .chat.sources import ChatSources, OpenedChats
from .corpus import Corpus, Kind
from .division import Division
from .documents import Kinds
from .files import not_for_training
from .fingerprints import fingerprint, is_read_whole
from .integrity import Version
from .long_documents import LongDocuments, Selection, long_documents
from .plugin import DataSource, Encode, PluginShard
from .position import Position
from .prepared import Prepared, UsedTokenizer
from .provenance import Ends, Provenance
from .records import records_in
from .shards import Shard, ShardSlice
from .splits import Split, splits
from .streams import open_local
from .text import check_stored_size, read_texts
from .token_files import TokenFileOpener, TokenFiles
from .unsupported import unlearned_fields
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from ..job.team import Team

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

    Training always has a position, if only an empty one. An evaluation has none. With a `team`, all of its ranks
    open the same entries together, and divide the work.
    """

    def __init__(
        self,
        data: DataConfig,
        tokenizer: TokenizerSource | None,
        vocabulary: Vocabulary,
        earlier: Position | None,
        team: "Team | None" = None,
    ) -> None:
        self._data, self._tokenizer, self._vocabulary = data, tokenizer, vocabulary
        self._team, self.division = team, Division(team, reading_threads(data.reads_a_bucket()))
        self._provenance = Provenance(data, tokenizer)
        self._token_files = TokenFileOpener(self._provenance, vocabulary, self.division)
        self.chats = ChatSources(data, tokenizer, vocabulary, self._provenance)
        self._trains, known = bool(earlier), earlier.sources if earlier else []
        self._known = {old.path.partition(" (min_tokens=")[0]: old for old in known}
        self._earlier_readings = list(dict.fromkeys(old.reading for old in known))
        self._fingerprints = {old.fingerprint for old in known}
        self.validation = Reading.of(data)
        """Says how `data.valid` is read."""
        self._contents: dict[tuple[Name, Reading], Content] = {}
        self._training: dict[Name, Content] = {}
        self._splits: dict[Name, Split] = {}
        self._used: dict[Name, Content] = {}  # These have a share of the samples.
        # For each file, it lists the entries that train on it. Each maps its files to the end of their training tokens.
        self._trained: dict[str, list[dict[str, int]]] = defaultdict(list)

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

    def for_training(self, entries: Sequence[Source]) -> list[Corpus]:
        contents, cut = self._split(entries)
        for entry, content, split in zip(entries, contents, cut, strict=True):
            if entry.weight != 0:
                ends = {self._token_files.real_path(part.shard.path): part.size for part in split.training}
                for file in ends:
                    self._trained[file].append(ends)
                self._used[entry.type, entry.data_name()] = content
        return self._corpora(entries, contents, cut, "data.train", held_out=False)

    def for_validation(self, entries: Sequence[Source], held_out: bool = False) -> list[Corpus]:
        """Opens entries of `data.valid`, or what is `held_out` of those of `data.train`."""
        if held_out:
            contents, cut = self._split(entries)
        else:
            contents = self._open(entries, "data.valid", lambda entry: self._read(entry, "data.valid", self.validation))
            cut = [Split.whole(content.shards) for content in contents]
        corpora = self._corpora(entries, contents, cut, "data.train" if held_out else "data.valid", held_out)
        for corpus, split in zip(corpora, cut, strict=True):
            corpus.notes = [*corpus.notes, *self._overlaps(corpus, split.side(held_out))]
        return corpora

    def _open(self, entries: Sequence[Source], key: str, read: Callable[[Source], Content]) -> list[Content]:
        self._token_files.open((entry.path for entry in entries if entry.type == FILES), key)
        contents = self.division.alone(read, entries, threads=1)
        if self._team and entries:  # Ranks can divide the work on a source only if it is the same on all.
            self._check_ranks_agree(self._team)
        return contents

    def _check_ranks_agree(self, team: "Team") -> None:
        """Each rank has read raw files and run plugins' code by itself."""
        in_memory = (it for it in self._contents.values() if it.kind != "tokens" and not it.records)
        if own := [[it.kind, it.shards[0].path, it.fingerprint] for it in in_memory]:
            first = team.lead(lambda: own)
            team.each(lambda: _refuse_differences(own, first, team.rank))

    def _split(self, entries: Sequence[Source]) -> tuple[list[Content], list[Split]]:
        """Opens entries of `data.train`, and cuts off what is held out."""
        contents = self._open(entries, "data.train", self._training_content)
        names = [(entry.type, entry.data_name()) for entry in entries]
        new = {name: (name[1], it.shards) for name, it in zip(names, contents, strict=True) if name not in self._splits}
        self._splits |= zip(new, splits(list(new.values()), self._data, self.division), strict=True)
        return contents, [self._splits[name] for name in names]

    def _overlaps(self, corpus: Corpus, slices: list[ShardSlice]) -> Iterator[str]:
        """Naming the same files in both keys is deliberate, and gets a warning. A partial overlap is a mistake."""
        files = {self._token_files.real_path(part.shard.path): part for part in slices}
        for ends in {id(ends): ends for file in files for ends in self._trained.get(file, ())}.values():
            if shared := [it.shard.path for file, it in files.items() if it.size and it.start < ends.get(file, 0)]:
                fault = f"{corpus.source} is validated on tokens of {shared[0]} that data.train has too."
                if files.keys() == ends.keys():
                    yield f"warning: {fault}"
                else:
                    way_out = "Leave that file out of one with a glob, or, if it is meant, name it by itself in both."
                    yield self._refuse_or_warn(f"{fault} {way_out}", corpus.reading.format_1)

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
        if self._opened(entry):
            return readings[0] if readings else Reading.of(data)
        for reading in dict.fromkeys(readings):
            with suppress(Refusal):  # A new source need not be readable in an earlier way.
                content = self._read(entry, "data.train", reading)
                (split,) = splits([(entry.data_name(), content.shards)], data, Division())
                if _selected_fingerprint(entry, content, split) in self._fingerprints:
                    return reading
        # At another length, other conversations fit, which makes it a new source.
        is_new = not old or (old.order.seq_len != data.seq_len and holds_conversations(files))
        return Reading.of(data) if is_new else readings[0]

    def _files_of(self, entry: Source, key: str) -> list[str]:
        return [] if isinstance(entry, DataSource) else self._token_files.files(entry.path, key)

    def _opened(self, entry: Source) -> TokenFiles | None:
        return None if isinstance(entry, DataSource) else self._token_files.opened.get(entry.path)

    def _corpora(
        self, entries: Sequence[Source], contents: list[Content], cut: list[Split], key: str, held_out: bool
    ) -> list[Corpus]:
        pairs = zip(entries, cut, strict=True)
        wanted = [Selection(split.side(held_out), entry.min_tokens) for entry, split in pairs if entry.min_tokens]
        long, corpora = iter(long_documents(wanted, self.division)), []
        for entry, content, split in zip(entries, contents, cut, strict=True):
            corpora.append(
                self._corpus(entry, content, split, next(long) if entry.min_tokens else split.side(held_out))
            )
            if not corpora[-1].size:
                raise Refusal(
                    f"{key}: {entry.data_name()} has no {'held-out ' * held_out}document of "
                    f"min_tokens={entry.min_tokens:,} or more. Lower that{', or raise data.valid_share' * held_out}."
                )
        return corpora

    def _corpus(
        self, entry: Source, content: Content, split: Split, parts: Sequence[ShardSlice | LongDocuments]
    ) -> Corpus:
        notes = content.notes
        if held := sum(part.size for part in split.held_out):
            notes = [*notes, f"{entry.data_name()}: {held:,} tokens are held out for validation"]
        return Corpus(
            entry.entry_name(),
            parts,
            self._vocabulary,
            content.reading,
            _selected_fingerprint(entry, content, split),
            notes=notes,
            version=content.version,
            packed=self._data.pack or content.kind == "conversations",
            kind=content.kind,
        )

    def _read(self, entry: Source, key: str, reading: Reading) -> Content:
        name, files = entry.data_name(), self._files_of(entry, key)
        if isinstance(entry, DataSource):
            read = partial(self._open_plugin, entry)
        elif opened := self._opened(entry):
            read = partial(self._open_indexed, name, opened)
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
        shard = PluginShard(name, entry, encode, self._vocabulary, self.division.tick)
        notes = self._boundary_notes(name, encode.boundaries, "the plugin")
        if shard.is_sampled:
            notes.append(f"{name}: a resume compares its keys, its documents' lengths and a few documents, not all")
        if encode.boundaries:
            reading = reading.resolved(self._provenance.tokenizer())
        return Content("plugin", [shard], shard.fingerprint, reading, notes, [encode.boundaries])

    def _open_indexed(self, path: str, files: TokenFiles, reading: Reading) -> Content:
        if files.fingerprint is None:
            return self._open_chats(path, files, reading)
        version = None if is_read_whole(files.shards) else Version.of(files.filled)
        return Content(
            "tokens", files.filled, files.fingerprint, reading, files.notes, files.ends, files.records, version
        )

    def _read_texts(self, path: str, files: list[str], reading: Reading) -> Content:
        tokenizer, format_1 = self._provenance.tokenizer(), reading.format_1
        boundaries = reading.boundaries(tokenizer)
        notes = [f"{path}: {describe(tokenizer, *boundaries)}" + ", as when the run began" * format_1]
        if fault := Kinds.of((file, open_local) for file in files).stray:
            notes.append(self._refuse_or_warn(fault, format_1))
        shards = read_texts(path, files, tokenizer, boundaries, format_1, self.division.tick)
        notes += unlearned_fields(path, records_in(files), "`text`")
        return Content("text", shards, fingerprint(shards, self._vocabulary), reading, notes, [boundaries])

    def _read_chats(self, path: str, files: list[str], reading: Reading) -> Content:
        chats = self.chats.raw(path, files, reading)
        notes = self._boundary_notes(path, chats.boundaries, "the chat template")
        notes += unlearned_fields(path, records_in(files), "the conversation")
        return self._chat_content(
            chats, reading, notes, [chats.boundaries], fingerprint([chats.whole], self._vocabulary)
        )

    def _open_chats(self, path: str, files: TokenFiles, reading: Reading) -> Content:
        self._token_files.share_tables(files, self._data.seq_len)
        chats = self.chats.stored(path, files.shards, files.records, self._token_files.listing)
        notes = files.notes + ([] if files.ends else self._boundary_notes(path, None, "the chat template"))
        digest = self.division.lead(lambda: fingerprint([chats.whole], self._vocabulary))
        content = self._chat_content(chats, reading.model_copy(update={"format_1": False}), notes, files.ends, digest)
        version = None if is_read_whole([chats.whole]) else Version.of(files.filled)
        return replace(content, records=files.records, version=version)

    def _chat_content(
        self,
        chats: OpenedChats,
        reading: Reading,
        notes: list[str],
        ends: Sequence[Ends | Boundaries | None],
        digest: str,
    ) -> Content:
        notes = chats.notes + notes
        if chats.unlearnable_end:
            notes.append(self._refuse_or_warn(chats.unlearnable_end, reading.format_1))
        return Content("conversations", chats.shards, digest, reading, notes, ends)

    def _boundary_notes(self, name: str, boundaries: Boundaries | None, writer: str) -> list[str]:
        if boundaries:
            return [f"{name}: {describe(self._provenance.tokenizer(), *boundaries)}"]
        keys = " and ".join(f"data.{key}" for key in Ends._fields if self._data.is_explicit(key))
        return [f"{name}: {writer} writes its special tokens, not {keys}"] if keys else []


def open_sources(
    config: Config, earlier: Position | None = None, resumes: bool = False, team: "Team | None" = None
) -> Sources:
    evaluated = config.eval.weights if config.eval.weights != "init" else None
    vocabulary = Vocabulary(config.model, config.lora.rank > 0, config.run.dir if resumes else evaluated)
    return Sources(config.data, config.tokenizer, vocabulary, earlier, team)


def _selected_fingerprint(entry: Source, content: Content, split: Split) -> str:
    """Adds to the content's fingerprint what `data.valid_share` and `min_tokens` select of it."""
    if not (entry.min_tokens or any(part.size for part in split.held_out)):
        return content.fingerprint
    trained = sum(part.size for part in split.training)
    return xxhash.xxh3_128_hexdigest(f"{content.fingerprint} {trained} {entry.min_tokens}".encode())


def _refuse_differences(own: list[list[str]], first: list[list[str]], rank: int) -> None:
    known = {digest for _, _, digest in first}
    for kind, name, _ in (each for each in own if each[-1] not in known):
        way_out = (
            "Make them depend on their index and the source's keys alone: not on the rank, on hash() or on the order "
            "of a set or a folder."
            if kind == "plugin"
            else "Give every node the same files and the same tokenizer."
        )
        raise Refusal(f"{name} gives other documents on rank {rank} than on rank 0. {way_out}")
