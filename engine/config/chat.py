"""The `data.chat` section."""

from ...models.architecture import Settings


class ChatConfig(Settings):
    """How conversations become tokens."""
