"""Paths, as users type them in a config or on the command line."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from .errors import Refusal

# A path may end in anything, so only its start decides. `zip::s3://` is how fsspec chains addresses.
_ADDRESS = re.compile(r"\s*([a-z0-9]+::)*[a-z][a-z0-9+._-]*://", re.IGNORECASE)


def local_path(text: str, name: str, takes: str = "a local path") -> str:
    """Expands `~`. An address is refused, since it would be taken for a folder such as `./s3:/bucket`."""
    if _ADDRESS.match(text):
        raise Refusal(f"{name} takes {takes}, and {without_password(text)} is an address. {_way_out(text)}")
    path = os.path.expanduser(text)
    if path.startswith("~") and not os.path.exists(path):
        home = path.partition("/")[0]
        raise Refusal(f"{name}: {home} is nobody's home folder. Start with ~/ for your own, or write ./{text}")
    return path


def without_password(text: str) -> str:
    """Hides the password and the query of an address that a message will show."""
    return re.sub(r"(://[^/@:\s]*):\S*@", r"\1:...@", re.sub(r"(://[^?]*\?).*=.*", r"\1...", text))


def path_parser(name: str) -> Callable[[str], Path]:
    """Parses a command's argument. It has to see the text, since a `Path` has already made `://` into `:/`."""
    return lambda text: Path(local_path(os.fspath(text), name))


def _way_out(address: str) -> str:
    if os.path.exists(address):
        return f"For what is already here under that name, write ./{Path(address)}"
    if address.lower().startswith("file://"):
        return "Leave out `file://`."
    if re.match(r"hf://|https?://huggingface\.co/", address, re.IGNORECASE):
        return "Where the hub can be named, write OWNER/NAME. `ithaca prepare` turns a data set there into local files."
    return "Give a path on a mounted file system, and copy the files to or from the address."
