"""Keeps compiled code where no other user can plant any. Torch's own place is a name in /tmp that anyone can guess."""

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


def cache_variables(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Returns the variables that put the compilers' caches in `folder`, except those that the user has set."""
    places = {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TRITON_CACHE_DIR": folder / "triton"}
    # Importing the compiler puts torch's default into the environment, as if the user had chosen it.
    torchs_own = os.path.join(tempfile.gettempdir(), "torchinductor_")
    return {name: str(place) for name, place in places.items() if (env.get(name) or torchs_own).startswith(torchs_own)}


def use_private_caches() -> None:
    """Sets the caches' variables in this process, which `launch` may not have started."""
    os.environ.update(cache_variables(os.environ, private_folder(os.environ)))


def _is_private(path: Path) -> bool:
    with suppress(OSError):
        status = path.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return False
