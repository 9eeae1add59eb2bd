"""What a model is, besides its weights and its architecture. The record goes from each checkpoint to the next.

Format 1 stores none, so there it is worked out from the run's config and data.
"""

from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from ...parallel_state.errors import Failure, Refusal
from ..checkpoint import Checkpoint
from ..checkpoint.manifest import TOKENIZER
from ..config.data import DataConfig
from ..config.schema import Config, TokenizerSource
from ..data import Samples, open_samples
from ..data.boundaries import FORMAT_1
from ..data.chat.raw import holds_conversations
from ..data.chat.template import ChatTokenizer
from ..data.files import STDLIB, find_files, prefixes_in
from ..data.prepared import UsedTokenizer, read_record
from ..data.provenance import Ends, Provenance, is_prepared_with
from ..data.sources import Sources
from ..data.tokenizer import open_tokenizer, reachable, tokenizer_files, tokenizer_named
from ..job.team import Team
from .stored_config import run_config


class ChatFormat(BaseModel):
    template: str | dict[str, str]
    variables: dict[str, Any]
    end_of_turn: NonNegativeInt | None
    format_1: bool = False
    """The ids were those of `AutoTokenizer`, which may differ from `tokenizer.json`."""
    has_turns: bool = True
    """Records went through the template. Plain prompts with completions only hand it on."""

    @classmethod
    def of(cls, data: DataConfig, tokenizer: TokenizerSource | None, format_1: bool) -> Self | None:
        """Returns None if there is no template, since prompts with completions need none."""
        chat = ChatTokenizer(data, tokenizer)
        try:
            template = chat.template
        except Refusal:
            if data.chat.template:
                raise
            return None
        variables = {name: value for name, value in data.chat.variables.items() if name in str(template)}
        return cls(template=template, variables=variables, end_of_turn=chat.end_of_turn(), format_1=format_1)


class ModelRecord(BaseModel):
    trained_length: PositiveInt
    """The longest `data.seq_len` of all stages."""
    tokenizer: str | None = None
    """Its name, as the stage that chose it gave it."""
    prepared_with: UsedTokenizer | None = None
    """What prepared data says of its tokenizer, if that was out of reach."""
    earlier_contexts: list[dict[str, Any]] = []
    """The RoPE and window settings that earlier stages had, and later ones replaced."""
    documents: Ends | None = None
    """The BOS and EOS of the last stage that trained on documents."""
    chat: ChatFormat | None = None
    """The template of the last stage that trained on conversations."""
    left_out: list[str] = []
    """The tensors of the pretrained model that Ithaca does not train, and so that no checkpoint has."""
    tokenizer_files: dict[str, bytes] = Field(default={}, exclude=True)
    """There are none for `bytes`, or if the tokenizer was out of reach."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """Format 1 has no record. `stored_record` works out more of one than its length."""
        try:
            stored = checkpoint.state.get("model") or {"trained_length": checkpoint.config["data"]["seq_len"]}
            return cls.model_validate(stored | {"tokenizer_files": checkpoint.tokenizer_files()})
        except (ValidationError, LookupError, TypeError):
            raise Refusal(f"{checkpoint.path} has no valid record of its model; choose another checkpoint.") from None

    @classmethod
    def inherited_by(cls, config: Config) -> Self:
        """Random weights have no record, and count as trained on one token."""
        return cls.model_validate(config._inherited_record or {"trained_length": 1})

    @property
    def files(self) -> dict[str, bytes]:
        """Returns the files that a checkpoint stores for the record, by their paths in it."""
        return {f"{TOKENIZER}/{name}": content for name, content in self.tokenizer_files.items()}

    def with_tokenizer(self, source: TokenizerSource) -> Self:
        """Returns a copy with that tokenizer's name and files, unless `source` is a model that comes without one."""
        files = {} if source.name == "bytes" else tokenizer_files(*source)
        has_one = files or source.name == "bytes"
        return self.model_copy(update={"tokenizer": source.name, "tokenizer_files": files} if has_one else {})


def has_record(checkpoint: Checkpoint) -> bool:
    """A checkpoint of format 1 has none."""
    return bool(checkpoint.state.get("model"))


def record_model(config: Config, samples: Samples, team: Team) -> ModelRecord:
    """Returns what this run has inherited and what it trains on, for its checkpoints. Only rank 0 has the files."""
    inherited = ModelRecord.inherited_by(config)
    inherited.trained_length = max(inherited.trained_length, config.data.seq_len)
    return team.each(lambda: inherited if team.rank else _extended(inherited, config, samples))


def _extended(record: ModelRecord, config: Config, samples: Samples) -> ModelRecord:
    sources, inherited_name = samples.sources, config._stored_tokenizer and record.tokenizer
    for source in filter(None, (config.tokenizer, sources.prepared_tokenizer())):
        try:
            record = record.with_tokenizer(source)
        except Refusal:  # Token ids need no tokenizer to train on, so it is the export that must find it.
            record.tokenizer = source.name
        if record.tokenizer_files or record.tokenizer == "bytes":
            break
    record.tokenizer = inherited_name or record.tokenizer
    if not record.tokenizer:
        record.prepared_with = next((used for _, used in sources.prepared_with), record.prepared_with)
    if ends := sources.document_ends:
        record.documents = ends[0]
    if sources.has_conversations:
        chat = _chat_format(config, sources)
        record.chat = chat.model_copy(update={"has_turns": sources.chats.has_turns}) if chat else record.chat
    return record


def _chat_format(config: Config, sources: Sources) -> ChatFormat | None:
    format_1 = sources.has_conversations_of_format_1
    if (used := sources.chats.prepared) and used.template:
        variables = {name: value for name, value in used.variables.items() if name in str(used.template)}
        return ChatFormat(template=used.template, variables=variables, end_of_turn=used.end_of_turn, format_1=format_1)
    found = (source for source in (config.tokenizer, sources.prepared_tokenizer()) if source and reachable(*source))
    return ChatFormat.of(config.data, source, format_1) if (source := next(found, None)) else None


def stored_record(checkpoint: Checkpoint, named: str | None = None) -> ModelRecord:
    """Returns the record with its tokenizer's files. A missing tokenizer is refused, unless `named` locates it."""
    record, given = ModelRecord.of(checkpoint), TokenizerSource(named, "--tokenizer") if named else None
    if not has_record(checkpoint):
        return _of_format_1(checkpoint, record, given)
    if (used := record.prepared_with) and not record.tokenizer:
        source = given or TokenizerSource(used.name, "the prepared data's tokenizer")
        if not is_prepared_with(tokenizer_named(*source), used):
            raise Refusal(f"{source.name} is not the tokenizer that the run's data was prepared with")
        return record.with_tokenizer(source)
    if given:
        return record.with_tokenizer(given)
    if record.tokenizer and not record.tokenizer_files:
        return record.with_tokenizer(TokenizerSource(record.tokenizer, "the run's tokenizer"))
    return record


def _of_format_1(checkpoint: Checkpoint, record: ModelRecord, given: TokenizerSource | None) -> ModelRecord:
    config = run_config(checkpoint)
    files = {entry.path: _files(entry.path) for entry in config.data.train if entry.weight != 0}
    prefixes = prefixes_in([file for found in files.values() for file in found or []])
    prepared = next(((prefix, found.tokenizer) for prefix in prefixes if (found := read_record(prefix))), None)
    is_missing = None in files.values()
    if source := given or config.tokenizer:
        record = record.with_tokenizer(source)
    if prepared:
        record.documents = Ends(prepared[1].bos, prepared[1].eos)
        record = record if record.tokenizer else record.with_tokenizer(_tokenizer_of_prepared(config, *prepared))
    if not record.tokenizer:
        if is_missing:
            raise Refusal(f"Only the run's data can name its tokenizer, and it is gone: {', '.join(files)}")
        return record

    config._stored_tokenizer = record.tokenizer
    has_chats = [holds_conversations(found or []) for found in files.values()]
    # Conversations are always packed, and that is all that tells what files held that are gone.
    is_packed = any(source["order"].get("packed") for source in checkpoint.state.get("data", {}).get("sources", []))
    if any(has_chats) or (is_missing and is_packed):
        record.chat = ChatFormat.of(config.data, config.tokenizer, format_1=True)
    if not prefixes and not all(has_chats):
        with suppress(Refusal):
            record.documents = Ends(*FORMAT_1.boundaries(open_tokenizer(config.tokenizer)))
    return record


def check_tokenizer_of_format_1(checkpoint: Checkpoint) -> None:
    """Only its data can show that such a run's tokenizer is as it was. This opens the data as a resume does."""
    if has_record(checkpoint) or not (position := checkpoint.state.get("data")):
        return
    config = run_config(checkpoint)
    if not config.tokenizer or config.tokenizer.name == "bytes":
        return
    if all(_files(entry.path) is not None for entry in config.data.train):
        try:
            open_samples(config, position)
        except Refusal:
            raise Refusal(
                f"{config.tokenizer.name} no longer gives the tokens that {checkpoint.path} was trained on, so that "
                "tokenizer or the data has changed"
            ) from None


def _files(path: str) -> list[str] | None:
    """Returns a data source's files, or None if they are gone."""
    with suppress(Failure):
        return [] if path == STDLIB else find_files(path)
    return None


def _tokenizer_of_prepared(config: Config, prefix: str, used: UsedTokenizer) -> TokenizerSource:
    if source := Provenance(config.data, config.tokenizer).tokenizer_of(prefix, used):
        return source
    raise Refusal(f"{prefix} was prepared with the tokenizer {used.name}, which is out of reach or has changed")
