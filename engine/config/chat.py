"""The `data.chat` section."""

from typing import Literal

from ...models.architecture import Settings


class ChatConfig(Settings):
    """How conversations become tokens."""

    template: str | None = None
    """A `.jinja` file, a folder or hub id that has a chat template, or `plain`. Default: the tokenizer's own."""
    variables: dict[str, bool | int | float | str] = {}
    """Passed to the template, such as `{enable_thinking: false}`. A record's `chat_template_kwargs` go over them."""
    overlong: Literal["skip", "refuse"] = "skip"
    """For a conversation that does not fit `data.seq_len`: count it and leave it out, or do not start. None is cut."""
