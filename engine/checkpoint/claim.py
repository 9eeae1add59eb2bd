"""Takes hold of where a run writes, and finds at the start what would make its first save fail."""

from contextlib import AbstractContextManager
from pathlib import Path

from ...parallel_state.errors import Refusal
from ..job.team import Team
from ..storage.checkpoints import CHECKPOINTS
from ..storage.locations import Location, is_present, locate
from .files import explained, flush, write_whole
from .folder import check_checkpoint_dir
from .holder import FOLDER
from .lock import RunLock


class Claim:
    """All ranks make one together. Only rank 0 has the locks, since no other rank removes anything."""

    def __init__(self, run_dir: Path, checkpoint_dir: Location | None, saves: bool, team: Team) -> None:
        self._locks: dict[Location, RunLock] = {}
        try:
            with _usable(setting := f"run.dir={run_dir}"):
                lock_path = team.lead(lambda: self._lock(setting, run_dir))
            if checkpoint_dir:
                with _usable(setting := f"checkpoint.dir={checkpoint_dir}"):
                    lock_path = team.lead(lambda: self._lock(setting, _guarding(checkpoint_dir, run_dir)))
            if saves:
                with _usable(setting):
                    folder = checkpoint_dir or run_dir / CHECKPOINTS
                    team.lead(lambda: _make(folder))
                    team.each(lambda: _probe(folder, locate(lock_path), setting, team.rank))
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        for lock in self._locks.values():
            lock.check()

    def poll(self) -> None:
        """Raises if a heartbeat has found its lock gone. Otherwise it touches no file."""
        for place, lock in self._locks.items():
            if lock.lost:
                with explained(f"{place} was removed or cannot be read", "This job stops"):
                    lock.check()

    def release(self) -> None:
        for lock in self._locks.values():
            lock.release()

    def _lock(self, setting: str, place: Location) -> str:
        if place.resolve() not in self._locks:
            self._locks[place.resolve()] = RunLock(place, setting=setting)
        return str(self._locks[place.resolve()].path)


def _guarding(checkpoint_dir: Location, run_dir: Path) -> Location:
    """Returns the folder whose lock guards it. Where a run saves by default, that is the run's."""
    check_checkpoint_dir(checkpoint_dir, run_dir)
    is_default = checkpoint_dir.name == CHECKPOINTS and is_present(checkpoint_dir.parent / FOLDER)
    return checkpoint_dir.parent if is_default and not is_present(checkpoint_dir / FOLDER) else checkpoint_dir


def _usable(setting: str) -> AbstractContextManager[None]:
    return explained(f"{setting} cannot be used", "Choose a place that can be written", Refusal)


def _make(folder: Location) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    flush(folder.parent)
    flush(folder.parent.parent)


def _probe(folder: Location, lock_path: Location, setting: str, rank: int) -> None:
    lock_path.parent.parent.mkdir(parents=True, exist_ok=True)  # This makes NFS look again for a folder that it missed.
    if not is_present(lock_path):
        raise Refusal(
            f"rank {rank} does not see rank 0's files in {setting}; choose a folder that all nodes share, or give "
            "checkpoint.dir=s3://BUCKET/PATH"
        )
    probe = folder / f".probe-{rank}"
    probe.unlink(missing_ok=True)
    write_whole(probe, b"\0")
    probe.unlink()
