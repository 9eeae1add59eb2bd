"""Keeps compiled code where no other user can plant any. Torch's own place is a name in /tmp that anyone can guess."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..storage.private import private_folder


def cache_variables(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Returns the variables that put the compilers' caches in `folder`, except those that the user has set."""
    places = {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TRITON_CACHE_DIR": folder / "triton"}
    # Importing the compiler puts torch's default into the environment, as if the user had chosen it.
    torchs_own = os.path.join(tempfile.gettempdir(), "torchinductor_")
    return {name: str(place) for name, place in places.items() if (env.get(name) or torchs_own).startswith(torchs_own)}


def use_private_caches() -> None:
    """Sets the caches' variables in this process, which `launch` may not have started."""
    os.environ.update(cache_variables(os.environ, private_folder(os.environ)))
