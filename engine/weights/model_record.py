"""What a model is, besides its weights and its architecture. The record goes from each checkpoint to the next."""

from typing import Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from ...parallel_state.errors import Refusal
from ..checkpoint import Checkpoint
from ..checkpoint.manifest import TOKENIZER
from ..checkpoint.team import Team
from ..config.schema import Config, TokenizerSource
from ..data import Samples
from ..data.chat_template import ChatTokenizer
from ..data.prepared import UsedTokenizer
from ..data.provenance import Ends
from ..data.tokenizer_files import tokenizer_files


class ChatFormat(BaseModel):
    template: str | dict[str, str]
    variables: dict[str, Any]
    end_of_turn: NonNegativeInt | None
    format_1: bool = False
    """The ids were those of `AutoTokenizer`, which may differ from `tokenizer.json`."""

    @classmethod
    def of(cls, config: Config, format_1: bool) -> Self | None:
        """None if there is no template, as prompts with completions need none."""
        chat = ChatTokenizer(config)
        try:
            template = chat.template
        except Refusal:
            if config.data.chat.template:
                raise
            return None
        variables = {name: value for name, value in config.data.chat.variables.items() if name in str(template)}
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

    @property
    def files(self) -> dict[str, bytes]:
        """The files that a checkpoint stores for the record, by their paths in it."""
        return {f"{TOKENIZER}/{name}": content for name, content in self.tokenizer_files.items()}

    def with_tokenizer(self, source: TokenizerSource) -> Self:
        """It is left as it is if `source` is a model that comes without a tokenizer."""
        files = {} if source.name == "bytes" else tokenizer_files(*source)
        has_one = files or source.name == "bytes"
        return self.model_copy(update={"tokenizer": source.name, "tokenizer_files": files} if has_one else {})


def has_record(checkpoint: Checkpoint) -> bool:
    """A checkpoint of format 1 has none."""
    return bool(checkpoint.state.get("model"))


def record_model(config: Config, samples: Samples, team: Team) -> ModelRecord:
    """The record for this run's checkpoints: what it has inherited, and what it trains on. Only rank 0 has files."""
    inherited = ModelRecord.model_validate(config._inherited_record or {"trained_length": 1})
    inherited.trained_length = max(inherited.trained_length, config.data.seq_len)
    return team.each(lambda: inherited if team.rank else _extended(inherited, config, samples))


def _extended(record: ModelRecord, config: Config, samples: Samples) -> ModelRecord:
    sources, inherited_name = samples.sources, config._stored_tokenizer and record.tokenizer
    for source in filter(None, (config.tokenizer, sources.prepared_tokenizer())):
        try:
            record = record.with_tokenizer(source)
        except Refusal:  # token ids need no tokenizer to train on, so it is the export that must find it
            record.tokenizer = source.name
        if record.tokenizer_files or record.tokenizer == "bytes":
            break
    record.tokenizer = inherited_name or record.tokenizer
    if not record.tokenizer:
        record.prepared_with = next((used for _, used in sources.prepared_with), record.prepared_with)
    if ends := sources.document_ends:
        record.documents = ends[0]
    if sources.has_conversations:
        record.chat = ChatFormat.of(config, sources.has_conversations_of_format_1) or record.chat
    return record
