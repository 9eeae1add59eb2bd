"""A folder for caches in which no other user can plant anything. A fixed name in /tmp could be guessed."""

import os
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

PREFIX = "ithaca-private-"


def private_folder(env: Mapping[str, str]) -> Path:
    """Returns this user's folder on the node's own disk, where no other node races for it. Later jobs reuse it."""
    scratch = env.get("SLURM_TMPDIR", "")
    base = Path(scratch if os.access(scratch, os.W_OK) else tempfile.gettempdir())
    if base.name.startswith(PREFIX) and _is_private(base):  # A rank or its child has the folder as its TMPDIR.
        return base
    prefix = f"{PREFIX}{os.geteuid()}-"
    found = min(filter(_is_private, base.glob(f"{prefix}*")), default=None)
    return found or Path(tempfile.mkdtemp(prefix=prefix, dir=base))


def _is_private(path: Path) -> bool:
    with suppress(OSError):
        status = path.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return False
