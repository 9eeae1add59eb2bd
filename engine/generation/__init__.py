"""Writes text with a model on any layout, in order to look at the model or to score it."""
