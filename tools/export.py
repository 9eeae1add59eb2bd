"""`ithaca export`."""

import sys
from pathlib import Path


def export(source: Path, out_dir: Path, format: str, dtype: str | None) -> None:
    from ..engine.checkpoint.export import export

    checkpoint = export(source, out_dir, format, dtype, note=lambda text: print(text, file=sys.stderr))
    print(f"Exported step {checkpoint.step} from {checkpoint.path} to {out_dir}")
