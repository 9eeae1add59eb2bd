"""Files that a folder or a glob takes in, although their names say that they are not for training."""

import os
import re

from .files import INDEXED
from .records import is_record_file
from .streams import suffix_of

SPLIT = re.compile(r"(?<![A-Za-z])(?:(train|training)|validation|valid|val|dev|test|eval)(?![A-Za-z])")
UNFINISHED = "_temporary"  # Spark and Hadoop keep the attempts of a job here.


def not_for_training(files: list[str]) -> str | None:
    """Returns the fault, if any. It looks only at the part of the paths in which the files differ."""
    data = {file for file in files if is_record_file(file) or suffix_of(file) in ("", ".txt", *INDEXED)}
    if 2 * len(data) <= len(files):  # A source tree may well have a train/ and a test/.
        return None
    paths = list(map(os.path.abspath, files))
    shared = len(os.path.commonpath(paths))
    first: dict[bool, str] = {}
    for file, path in zip(files, paths, strict=True):
        if UNFINISHED in path[shared:].split(os.sep):
            return f"{file} is from a Spark job that has not finished, and may repeat records. Remove {UNFINISHED}/."
        if file in data and (split := SPLIT.search(path[shared:])):
            first.setdefault(bool(split[1]), file)
    if len(first) < 2:
        return None
    return (
        f"{first[False]} is held-out data by its name, and would be trained on with {first[True]}. Choose one split "
        "with a glob such as 'FOLDER/**/*train*'. To train on several, make each a source of its own."
    )
