"""`python -m ithaca.tools`, which is also how torchrun starts the command."""

from .cli import main

main()
