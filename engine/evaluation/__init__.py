"""Measures a model with forward passes, for validation during training and for `ithaca eval`."""
