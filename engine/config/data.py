"""The `data` section."""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    FieldSerializationInfo,
    NonNegativeFloat,
    NonNegativeInt,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    field_serializer,
    model_serializer,
)

from ...models.settings import OpenSettings, Registry, Settings, register
from ..storage.locations import in_bucket
from .numbers import Length
from .sets import with_sorted_sets

FILES = "files"


class Source(OpenSettings):
    """One entry of `data.train` or `data.valid`."""

    type: str = FILES
    """`files`, or the name of a plugin's data source, which may have more keys."""
    path: str = ""
    """A Megatron prefix, a file of text or conversations, a folder or a glob. Token files may be in `s3://`."""
    weight: NonNegativeFloat | None = None
    """This source's share of the samples. Without weights, every token is equally likely."""
    min_tokens: Length | None = None
    """Use only the documents that have this many tokens or more."""

    # These are methods, so that a plugin's keys can have any usual name.
    def own_keys(self) -> str:
        """Lists a plugin's keys that are not at their defaults, as in `[digits=4]`."""
        keys = self.model_dump(mode="json", exclude=set(Source.model_fields), exclude_defaults=True)
        return f"[{', '.join(f'{key}={json.dumps(keys[key])}' for key in sorted(keys))}]" if keys else ""

    def data_name(self) -> str:
        """Names what is read: a path, or a plugin's type with its keys."""
        return self.path if self.type == FILES else f"{self.type}{':' * bool(self.path)}{self.path}{self.own_keys()}"

    def entry_name(self) -> str:
        """Returns the entry's name in messages, metrics and checkpoints."""
        return self.data_name() + (f" (min_tokens={self.min_tokens})" if self.min_tokens else "")

    @model_serializer(mode="wrap")
    def _without_what_is_implied(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        dumped = with_sorted_sets(handler(self), self)
        return dict(pair for pair in dumped.items() if pair not in (("type", FILES), ("path", "")))


Source.registries = {"type": Registry("data source", Source)}


@register(FILES)
class Files(Source):
    path: str  # pyright: ignore[reportGeneralTypeIssues]


Entry = Annotated[Source, BeforeValidator(lambda entry: {"path": entry} if isinstance(entry, str) else entry)]
Sources = Annotated[
    list[SerializeAsAny[Entry]],
    BeforeValidator(lambda entries: [entries] if isinstance(entries, str | dict) else entries),
]
BoundaryToken = Annotated[str, Field(min_length=1), BeforeValidator(lambda token: "none" if token is None else token)]
# To a template the text `false` is true, so it is not left as text even in quotes.
Variable = Annotated[
    bool | int | str, BeforeValidator(lambda value: {"true": True, "false": False}.get(str(value).lower(), value))
]


class ChatConfig(Settings):
    """How conversations become tokens."""

    template: str | None = None
    """A `.jinja` file, a folder or hub id that has a chat template, or `plain`. Default: the tokenizer's own."""
    variables: dict[str, Variable] = {}
    """Passed to the template, such as `{enable_thinking: false}`. A record's `chat_template_kwargs` override them."""
    reasoning: Literal["learn", "as_rendered"] = "learn"
    """If the template drops the reasoning of earlier turns, learn it from extra documents, or leave it out."""
    overlong: Literal["skip", "refuse"] = "skip"
    """Whether a conversation longer than `data.seq_len` is left out or is an error. None is truncated."""
    broken: Literal["skip", "refuse"] = "refuse"
    """Whether a record that cannot be read or rendered is left out or is an error."""

    _inherited_template: str | dict[str, str] | None = None  # an earlier stage's, which goes before the tokenizer's own


class DataConfig(Settings):
    """What the model reads."""

    train: Sources = []
    """Paths, or `{path: ..., weight: ...}` to blend. `python-stdlib` is the source of Python's standard library."""
    valid: Sources = []
    """Sources to validate on, each reported by itself."""
    valid_share: float = Field(default=0, ge=0, lt=1)
    """Hold out this share from the end of each training source, and validate on it."""
    tokenizer: str | None = None
    """For raw text: `bytes`, or a Hugging Face folder or hub id. Default: that of `model.hf`."""
    bos: BoundaryToken = "auto"
    """The token that starts each document, or `none`. `auto`: the one that the tokenizer adds, if it adds one."""
    eos: BoundaryToken = "auto"
    """The token that ends each document. `auto`: the tokenizer's end of text, even if its EOS ends a chat's turn."""
    seq_len: Length = 4096
    """Tokens in a sample. `128K` is 131,072."""
    shuffle: bool = True
    """Shuffle the samples anew in each epoch, by `train.seed`."""
    document_mask: bool = True
    """Attention and positions restart with each document, and no token predicts the next document's first."""
    pack: bool = False
    """Fill samples with whole documents and a little padding. Only a document longer than a sample is cut."""
    balance: bool | Literal["auto"] = "auto"
    """Even out attention's cost over the data-parallel ranks. `auto` does so if it can be a fifth of a step."""
    megatron_order: bool = False
    """Take the samples, their shuffle and their blend from megatron-core, to compare with a Megatron-LM run."""
    skip_samples: list[tuple[NonNegativeInt, NonNegativeInt]] = []
    """Ranges `[first, end)` of sample numbers to leave out, as `ithaca samples` shows them."""
    chat: ChatConfig = Field(default_factory=ChatConfig)
    """For sources that hold conversations."""
    _inherited: frozenset[str] = frozenset()  # which of `bos` and `eos` were taken from the weights' record

    def reads_a_bucket(self) -> bool:
        return any(in_bucket(entry.data_name()) for entry in (*self.train, *self.valid))

    def is_explicit(self, key: str) -> bool:
        """Tells whether the user chose `bos` or `eos`."""
        return getattr(self, key) != "auto" and key not in self._inherited

    @field_serializer("bos", "eos")
    def _as_given(self, token: str, info: FieldSerializationInfo) -> str:
        """In a saved config, an inherited token would pass for the user's choice."""
        return "auto" if info.field_name in self._inherited else token
