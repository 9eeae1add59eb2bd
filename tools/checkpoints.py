"""`ithaca checkpoints`."""

from pathlib import Path


def checkpoints(run_dir: Path, verify: bool) -> None:
    raise NotImplementedError
