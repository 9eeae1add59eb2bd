"""With `checkpoint.dir`, each checkpoint holds the metrics so far, so that they outlive the disk of `run.dir`."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..checkpoint.contents import Contents
from ..checkpoint.files import explained, free_name, writing
from ..config.schema import Config
from ..storage.locations import Location
from ..watch.metrics_file import NAME


def logs_to_store(config: Config) -> dict[Path, int]:
    with suppress(OSError):  # A checkpoint without the metrics is better than none.
        path = Path(config.run.dir, NAME)
        return {path: path.stat().st_size} if config.checkpoint.dir else {}
    return {}


def restore_metrics(checkpoint: Location, run_dir: Path, tick: Callable[[], None] = lambda: None) -> str | None:
    """Puts the checkpoint's metrics in place, unless the folder's begin with them. Returns a note if it does."""
    if (blocks := Contents.of(checkpoint, tick).log(NAME)) is None:
        return None
    path, stored = run_dir / NAME, run_dir / f".stored-{NAME}"
    note = f"{path} is restored from {checkpoint.name}"
    with explained(f"{path} cannot be restored", "Make room there, or choose another run.dir"):
        try:
            with writing(stored) as file:
                file.writelines(blocks)
            path.touch()
            if _begins_with(path, stored):
                return None
            if not _begins_with(stored, path):  # It was edited, or is of a start that this checkpoint has replaced.
                note += f"; what it held is in {path.rename(free_name(run_dir / 'metrics.replaced.jsonl'))}"
            stored.replace(path)
        finally:
            stored.unlink(missing_ok=True)
    return note


def _begins_with(path: Path, beginning: Path) -> bool:
    with path.open("rb") as whole, beginning.open("rb") as part:
        return all(whole.read(len(block)) == block for block in iter(lambda: part.read(2**20), b""))
