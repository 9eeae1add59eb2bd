"""`ithaca checkpoints` lists a run's checkpoints. It changes nothing, and needs no torch."""

from contextlib import suppress

from ..engine.checkpoint.contents import Contents
from ..engine.checkpoint.files import CorruptCheckpoint
from ..engine.checkpoint.folder import MILESTONE, CheckpointFolder, find_checkpoints, folder_of
from ..engine.checkpoint.pins import pins_of
from ..engine.config.stages import naming
from ..engine.config.stored import saved_stages
from ..engine.job.report import show
from ..engine.storage.checkpoints import CHECKPOINTS, step_name
from ..engine.storage.locations import Location, exists, is_present
from ..engine.watch.divergence import stored_monitor, was_diverging
from ..parallel_state.errors import Failure

_ROW = "{:<13} {:<23} {:>10} {:>6}  {}"


def checkpoints(run_dir: Location, verify: bool) -> None:
    run_dir, failures = run_dir.expanduser(), []
    if not (stages := saved_stages(run_dir)):
        return _list(run_dir, verify)
    for stage in stages:
        show(f"stage {stage.name}" + " has not started" * (not exists(stage)))
        try:
            with naming(stage.name):
                if exists(stage):
                    _list(stage, verify)
        except Failure as failure:
            failures.append(str(failure))
    if failures:
        raise Failure("\n".join(failures))


def _list(run_dir: Location, verify: bool) -> None:
    try:
        folder, is_run = folder_of(run_dir), any((run_dir / name).is_dir() for name in (CHECKPOINTS, ".lock"))
        paths = list(folder.steps().values()) if is_run else find_checkpoints(run_dir)
        aside = folder.set_aside_entries()
    except OSError as error:
        raise Failure(
            f"{run_dir} cannot be read: {error.strerror or error}. Check its permissions and its storage"
        ) from error
    show(_ROW.format("checkpoint", "saved", "size", "ranks", "status") if paths else f"{run_dir} has no checkpoints")
    sound = _last_sound(folder)
    faulty = [
        path.name for path in paths if not _show(path, verify, folder if path != run_dir else None, path == sound)
    ]
    for path in paths:
        with suppress(OSError):  # A checkpoint's own folder may be readable where the one around it is not.
            for pin in pins_of(path):
                release = f"to release it, delete {pin.file}" if pin.is_lasting else "it is released when that ends"
                show(f"{path.name} is pinned for {pin.holder}; {release}")
    for path in aside:
        show(f"set aside: {path.parent}/{path.name}")
    if faulty:
        raise Failure(f"{len(faulty)} of {len(paths)} checkpoints cannot be used: {', '.join(faulty)}")


def _last_sound(folder: CheckpointFolder) -> Location | None:
    """Returns the last checkpoint from before the loss diverged, if it has. The newest is always unconfirmed."""
    with suppress(OSError, Failure):
        paths = list(folder.steps().values())
        if paths and (monitor := stored_monitor(Contents.of(paths[-1]).state())):
            step = folder.last_sound(monitor.sound_step)
            sound = None if step is None else folder.path / step_name(step)
            return sound if monitor.in_trouble or sound not in paths[-2:] else None
    return None


def _show(path: Location, verify: bool, folder: CheckpointFolder | None, last_sound: bool) -> bool:
    """Prints the checkpoint's line, and says whether it can be used."""
    try:
        contents = Contents.in_run(path) if folder else Contents.of(path)
        contents.verify() if verify else contents.check_sizes()
        diverging = was_diverging(contents.state())
    except Failure as error:
        with suppress(OSError):
            if folder and path not in folder.steps().values():  # A running job has just replaced it.
                return True
        show(f"{path.name:<13} {'damaged' if isinstance(error, CorruptCheckpoint) else 'unreadable'}: {error}")
        return False
    manifest = contents.manifest
    size = f"{sum(contents.file_sizes().values()) / 1e6:,.1f} MB"
    status = ("good" if verify else "complete") + (", milestone" if is_present(path / MILESTONE) else "")
    status += ", diverging" * diverging + ", last sound" * last_sound
    show(_ROW.format(path.name, f"{manifest.saved_at:%Y-%m-%d %H:%M:%S %Z}", size, manifest.ranks, status))
    return True
