"""The `data.chat` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ...models.settings import Settings


def _meant(value: Any) -> Any:
    """A mapping's values arrive as text, and to a template the text `false` is true."""
    if not isinstance(value, str):
        return value
    return (
        int(value)
        if re.fullmatch(r"-?[0-9]{1,18}", value)
        else {"true": True, "false": False}.get(value.lower(), value)
    )


class ChatConfig(Settings):
    """How conversations become tokens."""

    template: str | None = None
    """A `.jinja` file, a folder or hub id that has a chat template, or `plain`. Default: the tokenizer's own."""
    variables: dict[str, Annotated[bool | int | str, BeforeValidator(_meant)]] = {}
    """Passed to the template, such as `{enable_thinking: false}`. A record's `chat_template_kwargs` go over them."""
    reasoning: Literal["learn", "as_rendered"] = "learn"
    """For reasoning that the template drops from earlier turns: learn it from further documents, or leave it out."""
    overlong: Literal["skip", "refuse"] = "skip"
    """For a conversation that does not fit `data.seq_len`: count it and leave it out, or do not start. None is cut."""
    broken: Literal["skip", "refuse"] = "refuse"
    """For a record that cannot be read, or that the template rejects: count it and leave it out, or do not start."""

    _inherited_template: str | dict[str, str] | None = None  # an earlier stage's, which goes before the tokenizer's own
