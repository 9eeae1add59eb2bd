"""The `model` section."""

from collections.abc import Callable, Collection
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
)

from ...models.architecture import CONTEXT_KEYS, Architecture


def _one_of(names: Callable[[], Collection[str]]) -> AfterValidator:
    def checked(name: str) -> str:
        if name not in names():
            raise ValueError(f"{name[:100]!r} is not one of {', '.join(names())}")
        return name

    return AfterValidator(checked)


class ModelConfig(Architecture):
    """The architecture, and where its initial weights come from."""

    hf: str | None = None
    """A folder, `config.json` or hub id that gives the architecture. Keys written beside or after it override it."""
    init: str = "random"
    """`random`; `pretrained`, for the weights of `hf`; or the path of a run, a checkpoint or a Megatron checkpoint."""
    init_depth_scaling: bool = False
    """Initialise the linears that write to the residual stream smaller, by √(2 × layers)."""
    init_keep: list[Literal["optimizer", "data"]] = []
    """What to keep from the run in `init` besides its weights: `optimizer` for its state, `data` for its position."""
    grow_vocab: Literal["mean"] | None = None
    """`mean` lets `vocab_size` exceed that of the initial weights. The new rows are the mean of the others."""
    override: list[Annotated[str, _one_of(lambda: [*Architecture.accepted_fields(), "tokenizer"])]] = []
    """Model keys, or `tokenizer`, to take from this config although the weights were trained with other values."""
    inherit: list[Annotated[str, _one_of(lambda: CONTEXT_KEYS)]] = []
    """RoPE, length and window keys to always take from the weights. Ithaca adds those that you did not set."""

    @property
    def init_is_a_path(self) -> bool:
        return self.init not in ("random", "pretrained")
