"""Opens a run's conversations, raw or prepared, and checks that all follow `data.chat` and have one chat template."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....parallel_state.errors import Refusal
from ...config.data import DataConfig
from ...config.schema import TokenizerSource
from ...storage.locations import in_bucket
from ...storage.threads import concurrently, reading_threads
from ..boundaries import Boundaries, Reading
from ..indexed import IndexedShard
from ..listing import Listing
from ..prepared import RECORD, Prepared
from ..provenance import Provenance
from ..vocabulary import Vocabulary
from .format_1 import Format1Tokenizer
from .prepared import PreparedConversations, StoredShard, census_of
from .raw import Conversations, read_conversations
from .size import check_size
from .table import ChatTable, UsedChat
from .template import ChatTokenizer, named_template, settings_digest

AGAIN = "prepare it again"


class OpenedChats(NamedTuple):
    shards: Sequence[Conversations | PreparedConversations]
    whole: Conversations | PreparedConversations
    """It joins the shards, so that the fingerprint is that of the raw files however they were sharded."""
    notes: list[str]
    unlearnable_end: str | None
    boundaries: Boundaries | None = None


class _Rendering(NamedTuple):
    source: str
    template: str | dict[str, str] | None
    variables: dict[str, Any]


class ChatSources:
    """What `data.chat` leaves open of the template and its variables is taken from prepared data."""

    def __init__(
        self, data: DataConfig, tokenizer: TokenizerSource | None, vocabulary: Vocabulary, provenance: Provenance
    ) -> None:
        self._data, self._tokenizer, self._vocabulary, self._provenance = data, tokenizer, vocabulary, provenance
        self._first: _Rendering | None = None
        self._checked: list[UsedChat] = []
        self.prepared: UsedChat | None = None
        """Holds the chat template that the run's prepared conversations bring, if they bring one."""

    @property
    def has_turns(self) -> bool:
        """Tells whether a source uses a chat template, which plain prompts with completions do not."""
        return self._first is not None

    def raw(self, source: str, files: list[str], reading: Reading) -> OpenedChats:
        self._check_document_mask(source)
        tokenizer = (Format1Tokenizer if reading.format_1 else ChatTokenizer)(self._data, self._tokenizer, reading)
        check_size(source, files, tokenizer)
        chats = read_conversations(source, files, tokenizer)
        if tokenizer.has_turns:
            self._check_alike(_Rendering(source, tokenizer.template, self._data.chat.variables))
        fault = tokenizer.unlearnable_end(self._vocabulary.model) if self._vocabulary.has_adapters else None
        return OpenedChats([chats], chats, chats.notes, fault, tokenizer.boundaries)

    def stored(
        self, source: str, shards: Sequence[IndexedShard], records: dict[str, Prepared], listing: Listing | None = None
    ) -> OpenedChats:
        """`shards` includes the empty ones, whose tables count records too."""
        self._check_document_mask(source)
        seq_len = self._data.seq_len

        def open_table(shard: IndexedShard) -> tuple[ChatTable, np.ndarray]:
            if not ((record := records.get(shard.prefix)) and record.conversations):
                raise Refusal(
                    f"{source} has prepared conversations beside {shard.path}, which is text or lacks its {RECORD}. "
                    "Restore that file, or make each kind a source of its own."
                )
            return (table := ChatTable(shard, record.conversations, listing)), table.tallies(seq_len)

        tables = concurrently(open_table, shards, reading_threads(in_bucket(source)))
        stored: list[StoredShard] = []
        with_template: list[UsedChat] = []
        for shard, (table, tallies) in zip(shards, tables, strict=True):
            stored.append(StoredShard(shard, table, seq_len, tallies, stored[-1] if stored else None))
            used = table.header.chat
            # Prompts with completions go through no template, but one that was chosen for them goes to the export.
            if table.has_turns or (used.template and (used.named or used.variables)):
                with_template.append(used)
        for used in with_template:
            if used not in self._checked:
                self._check_settings(source, used)
                self._check_special_tokens(source, used)
                self._check_alike(_Rendering(source, used.template, used.variables))
                self._checked.append(used)
        notes, fault = census_of(source, stored, self._data.chat, seq_len).notes(source, seq_len), None
        if with_template:
            self.prepared = used = with_template[0]
            notes.append(f"{source}: it was prepared with {_template_name(used)}{_with_variables(used.variables)}")
            if self._vocabulary.has_adapters and not used.named and (tokenizer := self._tokenizer_with(used)):
                fault = tokenizer.unlearnable_end(self._vocabulary.model)
        parts = [part for part in (PreparedConversations([shard]) for shard in stored) if part.size]
        return OpenedChats(parts, PreparedConversations(stored), notes, fault)

    def _check_document_mask(self, source: str) -> None:
        if not self._data.document_mask:
            raise Refusal(
                f"{source} holds conversations, which are packed and must not see each other, but "
                "data.document_mask is false. Set it to true."
            )

    def _check_settings(self, source: str, used: UsedChat) -> None:
        chat, prepared = self._data.chat, f"{source} was prepared with"
        if chat.template and named_template(chat.template, "data.chat.template") != used.template:
            raise Refusal(
                f"data.chat.template is {chat.template}, but {prepared} another, {_template_name(used)}. Remove the "
                f"key, or {AGAIN} with --chat-template {chat.template}."
            )
        if not chat.template and chat._inherited_template not in (None, used.template):
            raise Refusal(
                f"The weights were tuned with another chat template than {prepared}, {_template_name(used)}. To "
                f"change to that, name it in data.chat.template. Otherwise {AGAIN} with theirs as --chat-template."
            )
        for name, value in chat.variables.items():
            if repr(used.variables.get(name)) != repr(value):  # A template tells true from 1.
                had = f"{name}={used.variables[name]!r}" if name in used.variables else "no such variable"
                raise Refusal(
                    f"data.chat.variables has {name}={value!r}, but {prepared} {had}. Change the key, or {AGAIN} "
                    "with that --chat-variable."
                )
        if chat.reasoning != used.reasoning:
            raise Refusal(
                f"data.chat.reasoning is {chat.reasoning}, but {prepared} {used.reasoning}. Set "
                f"data.chat.reasoning={used.reasoning}, or {AGAIN} with --chat-reasoning {chat.reasoning}."
            )

    def _check_special_tokens(self, source: str, used: UsedChat) -> None:
        """Tokenizers with one vocabulary may name another EOS, so that an export would not write what was learned."""
        own = self._provenance.own
        if not own or settings_digest(own) == used.tokenizer_settings:
            return
        if (tokenizer := self._tokenizer_with(used)) and self._tokenizer and tokenizer.probe_ids() != used.probe:
            raise Refusal(
                f"{self._tokenizer.name} has other special tokens than the tokenizer that {source} was prepared "
                f"with, so the chat template gives other tokens. Set data.tokenizer to that one, or {AGAIN} with "
                f"--tokenizer {self._tokenizer.name}."
            )

    def _check_alike(self, rendering: _Rendering) -> None:
        """A checkpoint and an export have one template, so all of a run's conversations must."""
        first = self._first = self._first or rendering
        for key in ("template", "variables"):
            if getattr(first, key) != getattr(rendering, key):
                raise Refusal(
                    f"{first.source} and {rendering.source} differ in data.chat.{key}, and a model has one way to "
                    f"write a conversation. Set data.chat.{key} to what was prepared, and prepare all sources alike."
                )

    def _tokenizer_with(self, used: UsedChat) -> ChatTokenizer | None:
        """Returns the run's tokenizer, if it is in reach, with the prepared data's template."""
        if not self._provenance.own or used.template is None:
            return None
        chat = self._data.chat.model_copy(update={"variables": used.variables})
        tokenizer = ChatTokenizer(self._data.model_copy(update={"chat": chat}), self._tokenizer)
        tokenizer.template, tokenizer.has_turns = used.template, True
        return tokenizer


def _template_name(used: UsedChat) -> str:
    return f"the chat template {used.named}" if used.named else "its tokenizer's own chat template"


def _with_variables(variables: dict[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in variables.items())
