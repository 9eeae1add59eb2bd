"""Finds, opens and checks the token files of many sources at once.

Rank 0 lists them, and one rank reads what is needed of each shard. The others only hear what it found, so a start
touches each file a fixed number of times, on any number of ranks.
"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...parallel_state.errors import Refusal
from ..storage.locations import in_bucket
from . import stored_files
from .chat.table import ChatTable
from .checksums import CHECKSUMS
from .division import Division
from .files import INDEXED, STDLIB, listed_start, prefixes_in, source_files, spelled
from .fingerprints import fingerprints
from .indexed import Facts, IndexedShard
from .integrity import StartUpReader
from .listing import Listing
from .prepared import CONVERSATIONS, RECORD, Prepared, check_sets, check_size, read_record
from .provenance import Ends, Provenance
from .vocabulary import Vocabulary

CROWD = 16  # If more sources than this lie in one folder of a bucket, one listing serves them all.


@dataclass
class TokenFiles:
    """Holds what was found of one source."""

    shards: list[IndexedShard]
    records: dict[str, Prepared]
    ends: list[Ends]
    notes: list[str]
    fingerprint: str | None = None
    """Prepared conversations have none yet, since it depends on which of them fit."""

    @property
    def filled(self) -> list[IndexedShard]:
        return [shard for shard in self.shards if shard.size]

    @property
    def are_conversations(self) -> bool:
        return any(record.conversations for record in self.records.values())


class TokenFileOpener:
    def __init__(self, provenance: Provenance, vocabulary: Vocabulary, division: Division) -> None:
        self._provenance, self._vocabulary, self._division = provenance, vocabulary, division
        self.listing, self._reader = Listing(), StartUpReader(division)
        self._files: dict[str, list[str]] = {}
        self._real_paths: dict[str, str] = {}
        self.opened: dict[str, TokenFiles] = {}
        """It has those of the sources so far that are token files, by their paths."""

    def files(self, path: str, key: str) -> list[str]:
        """Raw files are listed by each rank, which reads them all anyway."""
        if path not in self._files:
            self._files[path] = source_files(path, key, self.listing)
        return self._files[path]

    def real_path(self, file: str) -> str:
        return self._real_paths.get(file) or os.path.realpath(file)

    def open(self, paths: Iterable[str], key: str) -> None:
        """Opens those of the sources that are token files. All ranks call it together."""
        if not (new := [path for path in dict.fromkeys(paths) if path not in self._files and path != STDLIB]):
            return
        found, in_buckets = self._division.lead(lambda: self._list(new, key))
        self._files |= found
        self.listing.learn(*in_buckets)
        if not (prefixes := {path: prefixes_in(files) for path, files in found.items()}):
            return
        distinct = list(dict.fromkeys(prefix for own in prefixes.values() for prefix in own))
        records = self._records(distinct)
        recorded = {path: {it: records[it] for it in own if it in records} for path, own in prefixes.items()}
        self._division.lead(lambda: self._check_sets(prefixes, recorded))
        if key == "data.train" and not self.opened:  # Otherwise each rank that checks a source would look for it.
            self._provenance.first_record = next(((prefix, it.tokenizer) for prefix, it in records.items()), None)
        facts = self._facts(distinct, records)
        opened = {}
        for path, own in prefixes.items():
            shards = [IndexedShard(prefix, facts=facts[prefix]) for prefix in own]
            for shard in shards:
                shard.is_prepared = shard.prefix in records
            opened[path] = TokenFiles(shards, recorded[path], [], [])
        self._check(opened)
        self.opened |= opened

    def share_tables(self, files: TokenFiles, seq_len: int) -> None:
        """Every rank needs the tallies of prepared conversations. From a bucket, rank 0 fetches them for all."""

        def read(shard: IndexedShard) -> str:
            record = files.records.get(shard.prefix)
            if record and record.conversations:
                ChatTable(shard, record.conversations, self.listing).tallies(seq_len)
            return shard.prefix + CONVERSATIONS

        if in_bucket(files.shards[0].prefix):
            division, pages = self._division, stored_files.pages
            pages.adopt(division.lead(lambda: pages.held({*division.alone(read, files.shards)})))

    def _list(self, paths: Sequence[str], key: str) -> tuple[dict[str, list[str]], tuple]:
        folders = Counter(listed_start(spelled(path)).rpartition("/")[0] for path in paths if in_bucket(path))
        crowded = [f"{folder}/" for folder, count in folders.items() if count > CROWD]
        self._division.alone(self.listing.starting, crowded)
        listed = self._division.alone(lambda path: source_files(path, key, self.listing), paths)
        found = {path: files for path, files in zip(paths, listed, strict=True) if prefixes_in(files)}
        return found, self.listing.of_buckets()

    def _records(self, prefixes: list[str]) -> dict[str, Prepared]:
        def read(prefix: str) -> str | None:
            if record := read_record(prefix, self.listing):
                check_size(prefix, record, self.listing)
            return record and record.model_dump_json()

        texts = zip(prefixes, self._division.map(read, prefixes), strict=True)
        return {prefix: Prepared.model_validate_json(text) for prefix, text in texts if text}

    def _check_sets(self, prefixes: dict[str, list[str]], records: dict[str, dict[str, Prepared]]) -> None:
        for path, own in prefixes.items():
            check_sets(spelled(path), own, records[path], self.listing)
            self._division.tick()

    def _facts(self, prefixes: list[str], records: dict[str, Prepared]) -> dict[str, Facts]:
        def read(prefix: str) -> tuple[Facts, str]:
            shard = IndexedShard(prefix, self.listing)
            if prefix not in records and self.listing.has(prefix + CONVERSATIONS):
                _refuse_conversations(shard)
            return shard.facts(), shard.path if in_bucket(prefix) else os.path.realpath(shard.path)

        found = dict(zip(prefixes, self._division.map(read, prefixes), strict=True))
        self._real_paths |= {f"{prefix}.bin": real for prefix, (_, real) in found.items()}
        return {prefix: facts for prefix, (facts, _) in found.items()}

    def _check(self, opened: dict[str, TokenFiles]) -> None:
        """Adds checksums where they are lacking, the boundary tokens, the notes and the fingerprints."""

        def provenance_of(path: str) -> tuple[list[tuple[int | None, int | None]], list[str]]:
            ends, notes = self._provenance.check(path, opened[path].filled, opened[path].records, self._vocabulary)
            return [each[:] for each in ends], notes

        uncovered = self._reader.cover({path: files.filled for path, files in opened.items()})
        checked = self._division.map(provenance_of, list(opened), threads=1)  # Threads would each load the tokenizer.
        for (path, files), (ends, notes) in zip(opened.items(), checked, strict=True):
            files.ends = [Ends(*each) for each in ends]
            files.notes = notes + _unused(path, self._files[path]) + uncovered[path]
        texts = [files for files in opened.values() if not files.are_conversations]
        digests = fingerprints([files.filled for files in texts], self._vocabulary, self._division)
        for files, digest in zip(texts, digests, strict=True):
            files.fingerprint = digest


def _refuse_conversations(without_record: IndexedShard) -> None:
    if without_record.size and without_record.tokens(0, 1)[0] < 0:
        raise Refusal(
            f"{without_record.path} holds prepared conversations, but {without_record.prefix}{RECORD} is missing. "
            "Copy that too, or run `ithaca prepare` again with --overwrite."
        )


def _unused(path: str, files: list[str]) -> list[str]:
    unused = [file for file in files if not file.endswith((*INDEXED, RECORD, CHECKSUMS, CONVERSATIONS))]
    return [f"{path}: only .bin/.idx pairs are read, not {len(unused):,} like {unused[0]}"] if unused else []
