"""The `ithaca` command: one small file a verb."""
