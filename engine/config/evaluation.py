"""The `eval` section."""

from ...models.architecture import Settings


class EvalConfig(Settings):
    """Validation during training, and `ithaca eval`."""
