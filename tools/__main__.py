"""Runs the command as `python -m ithaca.tools`, which is also how torchrun starts it."""

from .cli import main

main()
