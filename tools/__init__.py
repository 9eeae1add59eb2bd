"""Implements the `ithaca` command. `cli.py` declares its verbs."""
