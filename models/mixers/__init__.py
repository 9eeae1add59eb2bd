"""Mixers, and how ranks run them across the tokens."""
