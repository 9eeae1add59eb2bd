"""`ithaca export`."""

from pathlib import Path


def export(source: Path, out_dir: Path, format: str, dtype: str | None) -> None:
    raise NotImplementedError
