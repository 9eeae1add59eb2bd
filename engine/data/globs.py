"""Matches a path, a folder or a glob against a `Listing`, by the rules of `glob.glob` and on a disk or in a bucket."""

import glob
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from .listing import Listing


def literal_start(pattern: str) -> str:
    return re.split(r"[*?[]", pattern, maxsplit=1)[0]


def on_disk(pattern: str, listing: Listing) -> list[str]:
    """Returns the files and folders that match. Many globs in one folder need one listing of it."""
    folder, name = os.path.split(pattern)
    if literal_start(folder) != folder or name in ("", "**"):
        return glob.glob(pattern, recursive=True)
    return [path for path in listing.starting(literal_start(pattern)) if _name_matches(os.path.basename(path), name)]


def in_a_bucket(pattern: str, listing: Listing) -> list[str]:
    """Returns the objects that match, and those below a folder that does, but for hidden ones."""
    candidates, parts = listing.starting(literal_start(pattern)), pattern.split("/")
    for matches in _leads_to_literally, _leads_to:  # As on a disk, a name may have a bracket or a star in it.
        if found := [path for path in candidates if matches(parts, path.split("/"))]:
            return found
    return []


def _leads_to_literally(pattern: Sequence[str], path: Sequence[str]) -> bool:
    return _leads_to([glob.escape(part) for part in pattern], path)


def _leads_to(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Tells whether the pattern's parts match all of a path's parts, or a folder that shows it."""
    if not pattern or (list(pattern) == [""] and path):
        return not any(name.startswith(".") for name in path)
    if not path:
        return False
    if pattern[0] == "**":
        return _leads_to(pattern[1:], path) or (not path[0].startswith(".") and _leads_to(pattern, path[1:]))
    return _name_matches(path[0], pattern[0]) and _leads_to(pattern[1:], path[1:])


def _name_matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))
