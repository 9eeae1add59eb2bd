"""`ithaca verify`."""

from ..engine.config.load import load_config
from .launch import launch


def verify(source: str, overrides: list[str], nproc: int | None) -> None:
    launch("ithaca.engine.diagnostics.verify:verify", load_config(source, overrides), nproc)
