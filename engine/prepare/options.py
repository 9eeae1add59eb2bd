"""Defines the options of `ithaca prepare`."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Holds the command's options. `tools/prepare.py` has their help."""

    inputs: list[str]
    tokenizer: str
    output: str
    field: str | None = None
    separator: str | None = None
    bos: bool | None = None
    bos_token: str | None = None
    eos: str | None = None
    chat_template: str | None = None
    chat_variables: dict[str, bool | int | str] = dataclasses.field(default_factory=dict)
    chat_reasoning: Literal["learn", "as_rendered"] | None = None
    subset: str | None = None
    split: str | None = None
    shard: tuple[int, int] | None = None
    workers: int | None = None
    skip_broken: bool = False
    overwrite: bool = False

    def for_templates(self) -> list[str]:
        """Names the options that are given and that only a chat template heeds."""
        values = self.chat_template, self.chat_variables, self.chat_reasoning
        names = "--chat-template", "--chat-variable", "--chat-reasoning"
        return [name for name, value in zip(names, values, strict=True) if value]

    def for_boundaries(self) -> list[str]:
        """Names the options that are given and that choose a document's first or last token."""
        values = self.bos is True, self.bos is False, self.bos_token, self.eos
        names = "--bos", "--no-bos", "--bos-token", "--eos"
        return [name for name, value in zip(names, values, strict=True) if value]
