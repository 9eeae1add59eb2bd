"""The `profile` section."""

from ...models.architecture import Settings


class ProfileConfig(Settings):
    """Traces and memory snapshots of chosen steps."""
