"""Makes an export appear whole or not at all, in a folder or in a bucket."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ...parallel_state.errors import Refusal
from ..checkpoint.files import copy_file, create, flush, rename
from ..storage.locations import Location, names_in, remove_files
from ..weights.megatron import BACKENDS, TRACKER

CLAIM = ".unfinished-export"
# Each reader needs one of these, so they go last where nothing can be renamed.
_LAST = ("config.json", "adapter_config.json", BACKENDS, TRACKER)


class Folders(NamedTuple):
    """Small files are written to a local folder, where they may be read again. Weights go straight to their place."""

    small: Path
    large: Location

    def inner(self, name: str) -> "Folders":
        for folder in self:
            (folder / name).mkdir(exist_ok=True)
        return Folders(self.small / name, self.large / name)


def free_target(out_dir: Location) -> Location:
    target = Path(os.path.realpath(out_dir.expanduser())) if isinstance(out_dir, Path) else out_dir
    if (target / CLAIM).is_file():
        raise Refusal(
            f"{out_dir} holds an export that is under way, or was killed; choose another OUT_DIR, or remove it"
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Refusal(f"{out_dir} exists and is not an empty folder; choose another OUT_DIR, or remove it")
    if (target.is_mount() or target == Path.cwd()) if isinstance(target, Path) else not target.key:
        raise Refusal(f"{out_dir} is a bucket, a mount point or the working directory; name a folder in it")
    return target


@contextmanager
def whole_or_absent(target: Location, as_given: Location) -> Iterator[Folders]:
    try:
        scratch = _renamable_scratch(target) if isinstance(target, Path) else None
        if not scratch:
            target.mkdir(parents=True, exist_ok=True)
            create(target / CLAIM, secrets.token_hex(8).encode())
    except OSError as error:
        raise Refusal(f"{as_given} cannot be made: {error.strerror}; choose a folder that can be written") from None
    with _renamed_at_the_end(scratch, target) if scratch else _in_place(target) as folders:
        yield folders


def _renamable_scratch(target: Path) -> Path | None:
    """A mounted bucket may rename an empty folder, and no other."""
    scratch = target.with_name(f".{target.name[:100]}.partial-{secrets.token_hex(4)}")
    (probe := scratch.with_name(f"{scratch.name}-probe")).mkdir(parents=True)
    try:
        (probe / "file").write_bytes(b"")
        if not rename(probe, scratch):
            return None
        (scratch / "file").unlink()
        return scratch
    finally:
        shutil.rmtree(probe, ignore_errors=True)


@contextmanager
def _renamed_at_the_end(scratch: Path, target: Location) -> Iterator[Folders]:
    try:
        yield Folders(scratch, scratch)
        for path in (*scratch.rglob("*"), scratch):
            flush(path)
        scratch.rename(str(target))  # This fails if files have appeared there in the meantime.
        flush(target.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _in_place(target: Location) -> Iterator[Folders]:
    try:
        if names_in(target) != [CLAIM]:  # Another export may have ended while this one verified.
            raise Refusal(f"files have appeared in {target} meanwhile; choose another OUT_DIR")
    except BaseException:
        (target / CLAIM).unlink()
        raise
    with tempfile.TemporaryDirectory(prefix="ithaca-export-") as small:
        try:
            yield Folders(Path(small), target)
            for name in sorted(names_in(Path(small)), key=lambda name: (Path(name).name in _LAST, "/" not in name)):
                copy_file(Path(small, name), target / name)
        except BaseException:
            with suppress(OSError):  # Another export may have gone into a folder of its own in there.
                remove_files(target, [name for name in names_in(target) if Path(small, name).parent.is_dir()])
            raise
    (target / CLAIM).unlink()
