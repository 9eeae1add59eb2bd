"""`ithaca export`."""

from pathlib import Path

from ..engine.export.export import export as export_checkpoint
from ..engine.job.report import say, show


def export(source: Path, out_dir: Path, format: str, dtype: str | None, tokenizer: str | None = None) -> None:
    checkpoint = export_checkpoint(source, out_dir, format, dtype, say, tokenizer)
    show(f"Exported step {checkpoint.step} from {checkpoint.path} to {out_dir}")
