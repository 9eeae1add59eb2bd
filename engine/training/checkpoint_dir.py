"""Ties a run's folder to its `checkpoint.dir`, so that a run neither forgets its checkpoints nor takes another's."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import replace_file
from ..checkpoint.files import explained, write_whole
from ..checkpoint.folder import check_checkpoint_dir
from ..config.difference import changed_keys
from ..config.schema import Config
from ..config.stored import is_a_stage, stage_folders
from ..storage.checkpoints import HAS_SAVED, LINK, STAGES, checkpoints_of, newest_first, step_of
from ..storage.locations import Location, is_present, lies_in, read_range

OWNER = ".run-dir"  # This file in a `checkpoint.dir` has the absolute paths of its run, and of itself.


def check_place(config: Config, stored: dict[str, Any] | None) -> None:
    """`stored` is the config of the checkpoint that the start resumes, if there is one."""
    run_dir, place = Path(config.run.dir), config.checkpoint_dir
    with explained(f"{place} cannot be read", "Check its permissions and its storage", Refusal):
        if config.checkpoint.dir:
            check_checkpoint_dir(place, run_dir)
        if not _saves_in(run_dir, place):
            _check_none_is_left_behind(run_dir, place)
        if not stored and is_present(run_dir / HAS_SAVED):
            raise Refusal(
                f"{run_dir} has saved checkpoints in {checkpoints_of(run_dir)}, and this start finds none in {place}. "
                "Check checkpoint.dir, and that it is mounted. To start afresh, remove run.dir or choose another."
            )
    if stored:
        check_owner(config, lambda: changed_keys(config, stored))


def write_link(config: Config) -> None:
    """Lets whatever is given the run's folder find its checkpoints."""
    run_dir, place = Path(config.run.dir), config.checkpoint_dir.resolve()
    with explained(f"cannot write {run_dir / LINK}", "Make room there, or choose another run.dir", Refusal):
        if not config.checkpoint.dir:
            return (run_dir / LINK).unlink(missing_ok=True)
        name = os.path.relpath(str(place), run_dir.resolve()) if lies_in(place, run_dir) else str(place)
        replace_file(run_dir / LINK, os.fsencode(f"{name}\n"))
    with explained(f"cannot write {place / OWNER}", "Check its permissions and its storage", Refusal):
        write_whole(place / OWNER, json.dumps([str(run_dir.resolve()), str(place)]).encode())
        if is_a_stage(run_dir) and place.name == run_dir.name:
            names = "".join(f"{stage.name}\n" for stage in stage_folders(run_dir.parent))
            write_whole(place.parent / STAGES, names.encode())


def _saves_in(run_dir: Path, place: Location) -> bool:
    with suppress(OSError, ValueError):  # Another user's run may be out of reach.
        return checkpoints_of(run_dir).resolve() == place.resolve()
    return False


def _check_none_is_left_behind(run_dir: Path, place: Location) -> None:
    old, new = (next(iter(newest_first(each)), None) for each in (run_dir, place))
    if old and (step_of(old) or 0) > ((new and step_of(new)) or -1):
        is_linked = (run_dir / LINK).exists()
        back = f"give checkpoint.dir={old.parent}" if is_linked else "leave checkpoint.dir out"
        raise Refusal(
            f"{run_dir} has saved {old}, and this start would look in {place}, which lacks that step. To go on, copy "
            f"the checkpoint there, or {back}. For a new run, choose another run.dir."
        )


def check_owner(config: Config, changed: Callable[[], list[str]] = list) -> None:
    """Another `run.dir` may be a new disk for the same run, or another run that was given the same place by mistake.

    `changed` returns the keys in which the config differs from that of the checkpoints.
    """
    run_dir, place = Path(config.run.dir), config.checkpoint_dir
    with explained(f"{place} cannot be read", "Check its permissions and its storage", Refusal):
        owner = _owner_of(place) if config.checkpoint.dir else None
    if not owner or owner == run_dir.resolve():
        return
    held = f"checkpoint.dir={place} holds the checkpoints of run.dir={owner}"
    meant = owner.parent if is_a_stage(owner) else owner
    ways_out = f"Give this run a checkpoint.dir of its own, or, if that run is meant, give run.dir={meant}."
    if _saves_in(owner, place):
        raise Refusal(f"{held}, which is still there. {ways_out}")
    if not _saves_in(run_dir, place) and (keys := changed()):
        raise Refusal(f"{held}, and this config differs from theirs in {', '.join(keys)}. {ways_out}")


def _owner_of(place: Location) -> Path | None:
    """A copy of the checkpoints has none."""
    with suppress(FileNotFoundError, ValueError, TypeError, RecursionError):
        run_dir, written_in = json.loads(read_range(place / OWNER, 0, 2**16))
        return Path(run_dir) if written_in == str(place.resolve()) else None
    return None
