"""Rank 0 says where it listens, and with which secret, in a file that only the job's user can read."""

import errno
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, Field

PREFIX = ".ithaca-job-"
MAX_BYTES = 4096


class Invitation(BaseModel):
    address: str | None  # It is None where only MASTER_ADDR can give it.
    port: int = Field(gt=0, lt=2**16)
    secret: str


@contextmanager
def posted(invitation: Invitation, job: str, folders: Sequence[Path]) -> Iterator[None]:
    """Keeps the invitation in each writable folder during the block. Raises an OSError if none is writable."""
    with ExitStack() as cleanup:
        errors = []
        for folder in folders:
            try:
                for missing in [each for each in (*reversed(folder.parents), folder) if not each.exists()]:
                    missing.mkdir(exist_ok=True)
                    cleanup.callback(_remove, missing)
                descriptor, name = tempfile.mkstemp(prefix=f"{PREFIX}{job}-", dir=folder)
                cleanup.callback(_remove, Path(name))
                with open(descriptor, "w") as file:
                    if os.fstat(descriptor).st_mode & 0o077:
                        raise PermissionError(errno.EACCES, "it cannot keep a file private")
                    json.dump(invitation.model_dump(), file)
            except OSError as error:
                errors.append(error)
        if len(errors) == len(folders):
            raise errors[0]
        yield


def invitations(job: str, folders: Sequence[Path]) -> Iterator[Invitation]:
    """Yields the job's invitations. A killed start may have left one, so only a coordinator's answer proves it."""
    for folder in folders:
        for parent in reversed(folder.parents):
            with suppress(OSError):  # NFS remembers that a name was missing until its folder is opened again.
                os.close(os.open(parent, os.O_RDONLY))
        with suppress(OSError):
            for path in folder.glob(f"{PREFIX}{job}-*"):
                with suppress(OSError, ValueError):  # The file is gone, or only partly written.
                    if path.is_file() and _is_ours(path):
                        with path.open("rb") as file:
                            content = file.read(MAX_BYTES)
                        yield Invitation.model_validate_json(content)


def _is_ours(path: Path) -> bool:
    """Some filesystems show another owner, such as `nobody`, for the files that this user makes."""
    if (owner := path.lstat().st_uid) == os.geteuid():
        return True
    with tempfile.TemporaryFile(dir=path.parent) as own:
        return owner == os.fstat(own.fileno()).st_uid


def _remove(path: Path) -> None:
    with suppress(OSError):  # The folder may have come into use meanwhile.
        path.rmdir() if path.is_dir() else path.unlink()
