"""`ithaca checkpoints`. It changes nothing, and needs no torch."""

import os
from pathlib import Path

from ..engine.checkpoint.files import Damage, printable
from ..engine.checkpoint.folder import MILESTONE, find_checkpoints, folder_of
from ..engine.checkpoint.manifest import Contents
from ..parallel_state.errors import Failure

_ROW = "{:<13} {:<23} {:>10} {:>6}  {}"


def checkpoints(run_dir: Path, verify: bool) -> None:
    run_dir = run_dir.expanduser()
    folder = folder_of(run_dir)
    is_run = any(os.path.isdir(run_dir / name) for name in ("checkpoints", ".lock"))
    try:
        paths = list(folder.steps().values()) if is_run else find_checkpoints(run_dir)
        aside = folder.set_aside_entries()
    except OSError as error:
        raise Failure(f"{run_dir} cannot be read: {error}. Check its permissions and its disk") from error
    print(_ROW.format("checkpoint", "saved", "size", "ranks", "status") if paths else f"{run_dir} has no checkpoints")
    faulty = [path.name for path in paths if not _show(path, verify, of_a_run=path != run_dir)]
    for path in aside:
        print(f"set aside: {path.parent}/{printable(path.name)}")
    if faulty:
        raise Failure(f"{len(faulty)} of {len(paths)} checkpoints cannot be used: {', '.join(faulty)}")


def _show(path: Path, verify: bool, of_a_run: bool) -> bool:
    """Prints the checkpoint's line, and says whether it is sound."""
    try:
        contents = Contents.in_run(path) if of_a_run else Contents.of(path)
        contents.verify() if verify else contents.check_sizes()
    except Failure as error:
        if not os.path.lexists(path):  # a running job has just replaced it
            return True
        print(f"{path.name:<13} {'damaged' if isinstance(error, Damage) else 'unreadable'}: {error}", flush=True)
        return False
    manifest = contents.manifest
    size = f"{sum(record.size for record in manifest.files.values()) / 1e6:,.1f} MB"
    status = ("good" if verify else "complete") + (", milestone" if os.path.exists(path / MILESTONE) else "")
    print(_ROW.format(path.name, f"{manifest.saved_at:%Y-%m-%d %H:%M:%S %Z}", size, manifest.ranks, status), flush=True)
    return True
