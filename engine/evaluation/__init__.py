"""Forward passes that measure a model: validation during training, and `ithaca eval`."""
