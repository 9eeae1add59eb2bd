"""Checks that token files were made with this run's tokenizer, BOS and EOS."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ...models.hub import unpinned
from ...parallel_state.errors import Refusal
from ..config.data import FILES, DataConfig
from ..config.schema import TokenizerSource
from ..storage.locations import Location, in_bucket, locate
from .boundaries import AUTO, choose_bos, choose_boundaries, describe, name_of
from .files import find_files, prefixes_in
from .indexed import IndexedShard
from .prepared import Prepared, UsedTokenizer, read_record
from .shards import document_at
from .tokenizer import Tokenizer, keeps_encoding, open_tokenizer, reachable
from .vocabulary import Vocabulary

INSPECTED_DOCUMENTS = 8  # Of files that have no record, this many documents show the BOS and EOS.


class Ends(NamedTuple):
    """Holds the ids that a source's documents start and end with. Files from other tools may have neither."""

    bos: int | None
    eos: int | None


class Provenance:
    """Checks the token files of one config. It opens each tokenizer once, since a blend may have thousands."""

    def __init__(self, data: DataConfig, tokenizer: TokenizerSource | None) -> None:
        self._data, self._source = data, tokenizer
        self._named, self._prepared_with = cache(reachable), cache(is_prepared_with)
        self._fault: Refusal | None = None

    @cached_property
    def own(self) -> Tokenizer | None:
        """Opens the config's tokenizer, if it is in reach."""
        try:
            return open_tokenizer(self._source)
        except Refusal as refusal:  # A model need not come with a tokenizer, nor the hub be in reach.
            self._fault = refusal
            return None

    def tokenizer(self) -> Tokenizer:
        """Returns the config's tokenizer, or raises the reason why there is none."""
        if not self.own:
            raise self._fault or AssertionError
        return self.own

    def tokenizer_of(self, prefix: str, used: UsedTokenizer) -> TokenizerSource | None:
        """Finds the tokenizer that prepared these files: the copy beside them, or else what has the recorded name."""
        copies = [_absolute(locate(prefix).parent / used.folder)] if used.folder else []
        for name in (*copies, used.name):
            if (tokenizer := self._named(name)) and self._prepared_with(tokenizer, used):
                return TokenizerSource(name, "the prepared data's tokenizer")
        return None

    def check(
        self, source: str, shards: Sequence[IndexedShard], records: dict[str, Prepared], vocabulary: Vocabulary
    ) -> tuple[list[Ends], list[str]]:
        """Returns the boundary tokens that the files have, and lines for the start of the run."""
        notes, found = [], {}
        # A chat template writes its own special tokens.
        with_boundaries = {
            r.tokenizer for r in records.values() if not r.conversations or r.conversations.has_completions
        }
        for used, prefix in {record.tokenizer: prefix for prefix, record in records.items()}.items():
            notes += self._compare_tokenizers(source, used, prefix)
            if used not in with_boundaries:
                continue
            recorded = None if self.own else self.tokenizer_of(prefix, used)
            found[Ends(used.bos, used.eos)] = self._named(recorded.name) if recorded else self.own
        for prefix, record in records.items():
            if record.largest_id >= vocabulary.model.vocab_size:
                raise Refusal(
                    f"{prefix}.bin has token id {record.largest_id}, from the tokenizer {record.tokenizer.name}, "
                    f"outside model.vocab_size={vocabulary.model.vocab_size}. Prepare it with the model's tokenizer, "
                    f"or {vocabulary.advice(record.tokenizer.size)}."
                )
        if foreign := [shard for shard in shards if shard.prefix not in records]:
            if self._source:
                notes.append(f"{source}: its tokenizer is not checked, since `ithaca prepare` did not record one")
            if self.own:
                found[self._inspect(foreign, self.own)] = self.own
            else:
                self._check_keys(source, Ends(None, None), None)
        for ends, tokenizer in found.items():
            self._check_keys(source, ends, tokenizer)
            notes += [f"{source}: {describe(tokenizer, *ends)}", *self._unexpected(source, ends, tokenizer)]
        return [*found], list(dict.fromkeys(notes))

    def _compare_tokenizers(self, source: str, used: UsedTokenizer, prefix: str) -> list[str]:
        named, doubt = self._source, ""
        if named and self.own:
            if not self._prepared_with(self.own, used):
                recorded = self.tokenizer_of(prefix, used)
                other = f", or set data.tokenizer={recorded.name} if the model is for it" if recorded else ""
                if recorded and used.folder and in_bucket(prefix):  # The local copy goes with this process.
                    copy = locate(prefix).parent / used.folder
                    other = f", or, if the model is for it, download {copy} and name that in data.tokenizer"
                raise Refusal(
                    f"{prefix} was prepared with the tokenizer {used.name}, but {_label(named)} is another: "
                    f"the ids would mean other tokens. Prepare the data with that one{other}."
                )
            doubt = "" if used.encoding or used.name == "bytes" else _label(named)
            # What has that name may have changed since, so this is only a warning.
            likely = self._named(used.name) if doubt and os.path.exists(used.name) else None
            if likely and self._prepared_with(likely, used) and not keeps_encoding(likely, self.own):
                return [
                    f"warning: {prefix} was prepared with {used.name}, which splits some text otherwise than {doubt}. "
                    "For a new run, prepare it again with that."
                ]
        else:
            if named and named.key == "data.tokenizer" and unpinned(named.name) != unpinned(used.name):
                self.tokenizer()
            other, first = self.first_record or (prefix, used)
            if first.digest != used.digest or len({first.encoding, used.encoding} - {None}) > 1:
                raise Refusal(
                    f"{prefix} was prepared with the tokenizer {used.name}, but {other} with another, {first.name}. "
                    "Prepare both with the same. If one only adds tokens to the other, set data.tokenizer to it."
                )
            if named:
                return [f"{source}: its tokenizer, {used.name}, is not checked against the run's. {self._fault}"]
            if first != used and not (first.encoding and used.encoding) and used.name != "bytes":
                doubt = f"that of {other}"
        if not doubt:
            return []
        return [
            f"{source}: its tokenizer has the vocabulary of {doubt}. Whether the two split all text alike is not "
            "checked, since an earlier `ithaca prepare` did not record that"
        ]

    @cached_property
    def first_record(self) -> tuple[str, UsedTokenizer] | None:
        """Where the config has no tokenizer, the first source's stands in."""
        for path in (entry.path for entry in self._data.train if entry.type == FILES):
            with suppress(Refusal):  # An evaluation does not need the training data.
                for prefix in prefixes_in(find_files(path)):
                    if record := read_record(prefix):
                        return prefix, record.tokenizer
        return None

    def _inspect(self, shards: Sequence[IndexedShard], tokenizer: Tokenizer) -> Ends:
        """Returns the BOS and EOS that a few documents from all over the files share. Plain text does not count."""
        edges, ends = [], []
        for place in np.linspace(0, len(shards), INSPECTED_DOCUMENTS, endpoint=False).tolist():
            shard = shards[int(place)]
            document = document_at(shard, int(place % 1 * shard.size))
            edges.append([int(shard.tokens(at, at + 1)[0]) for at in (document[0], document[-1])])
        for key, (number, *others) in zip(Ends._fields, zip(*edges, strict=True), strict=True):
            is_boundary = number in tokenizer.special_tokens.values()
            with suppress(Refusal):
                is_boundary |= number == _expected(tokenizer, key, getattr(self._data, key))
            ends.append(number if is_boundary and set(others) == {number} else None)
        return Ends(*ends)

    def _check_keys(self, source: str, ends: Ends, tokenizer: Tokenizer | None) -> None:
        for key in filter(self._data.is_explicit, Ends._fields):
            token = getattr(self._data, key)
            if not tokenizer:
                raise Refusal(
                    f"data.{key}={token} cannot be checked against {source}, whose tokenizer is not known here. "
                    "Set data.tokenizer, or remove the key."
                )
            if _expected(tokenizer, key, token) != getattr(ends, key):
                raise Refusal(
                    f"data.{key} is {token}, but {source} is tokenised already, and its {describe(tokenizer, *ends)}. "
                    f"Set data.{key}=auto, or prepare it again with {_option(key, token)}."
                )

    def _unexpected(self, source: str, ends: Ends, tokenizer: Tokenizer | None) -> Iterator[str]:
        for key, has in ends._asdict().items():
            token = getattr(self._data, key)
            with suppress(Refusal):  # A tokenizer that names no such token expects none.
                if tokenizer and (wanted := _expected(tokenizer, key, token)) not in (has, None):
                    why = "the tokenizer calls for" if token == AUTO else "the weights were trained with"
                    yield (
                        f"warning: {source}: its documents lack the {key.upper()} that {why}, "
                        f"{name_of(tokenizer, wanted or 0)}. For a new run, prepare the data again"
                        + ("." if token == AUTO else f" with {_option(key, token)}.")
                    )


def _expected(tokenizer: Tokenizer, key: str, token: str) -> int | None:
    return choose_bos(tokenizer, token) if key == "bos" else choose_boundaries(tokenizer, "none", token).eos


def _label(named: TokenizerSource) -> str:
    return f"{named.key}={named.name}" if "." in named.key else named.key


def _option(key: str, token: str) -> str:
    if key == "eos":
        return f"--eos {token!r}"
    return "--no-bos" if token == "none" else f"--bos-token {token!r}"


def is_prepared_with(tokenizer: Tokenizer, used: UsedTokenizer) -> bool:
    if used.encoding:
        return tokenizer.digest(used.size) == used.encoding
    return tokenizer.probe_digest(used.size) == used.digest


def _absolute(path: Location) -> str:
    return os.path.abspath(path) if isinstance(path, os.PathLike) else str(path)
