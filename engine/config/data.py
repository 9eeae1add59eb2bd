"""The `data` section."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt

from ...models.architecture import Settings
from .chat import ChatConfig
from .numbers import Length


class Source(Settings):
    """One entry of `data.train`."""

    path: str
    """A Megatron prefix, a text file, a folder or a glob."""
    weight: NonNegativeFloat | None = None
    """This source's share of the samples. Without weights, every token is equally likely."""


Sources = Annotated[
    list[Annotated[Source, BeforeValidator(lambda entry: {"path": entry} if isinstance(entry, str) else entry)]],
    BeforeValidator(lambda entries: [entries] if isinstance(entries, str | dict) else entries),
]


class DataConfig(Settings):
    """What the model reads."""

    train: Sources = []
    """Paths, or `{path: ..., weight: ...}` to blend. `python-stdlib` is the source of Python's standard library."""
    valid: Sources = []
    """Sources to validate on, each reported by itself."""
    tokenizer: str | None = None
    """For raw text: `bytes`, or a Hugging Face folder or hub id. Default: that of `model.hf`."""
    seq_len: Length = 4096
    """Tokens in a sample. `128K` is 131,072."""
    shuffle: bool = True
    """Shuffle the samples anew in each epoch, by `train.seed`."""
    document_mask: bool = True
    """Attention and positions restart with each document, and no token predicts the next document's first."""
    skip_samples: list[tuple[NonNegativeInt, NonNegativeInt]] = []
    """Ranges `[first, end)` of sample numbers to leave out, as `ithaca samples` shows them."""
    chat: ChatConfig = Field(default_factory=ChatConfig)
    """For sources that hold conversations."""
