"""Lets only one job at a time use a run's folder, or its `checkpoint.dir`.

`flock` cannot decide this: on cluster filesystems it may be absent, local to a node, or outlive a dead node, and
a bucket has none. So the holder keeps changing a file, and a newcomer watches it. Holders take turns by creating the
next numbered file, which only one of them can do.
"""

import errno
import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Failure, Refusal
from ..storage.bucket_path import BucketPath
from ..storage.locations import Location, read_range
from .holder import FOLDER, identity, is_alive, parse_record, turns

BEAT_S = 1.0
LEASE_S = 20.0  # A holder on another node that is silent for this long counts as dead.
_RECORD_BYTES = 1024  # The size is fixed, so that a heartbeat overwrites in place and works on a full disk.
_NOT_IN_PLACE = (errno.EPERM, errno.ENOTSUP, errno.EBADF)  # A mounted bucket may only replace a file whole.


class RunLock:
    def __init__(self, run_dir: Location, lease_s: float = LEASE_S, beat_s: float = BEAT_S, setting: str = "") -> None:
        self._setting, self._mode = setting or f"run.dir={run_dir}", "r+b"
        self._run_dir, self._folder, self._lease_s, self._beat_s = run_dir, run_dir / FOLDER, lease_s, beat_s
        self._folder.mkdir(parents=True, exist_ok=True)
        self._released, self.lost = threading.Event(), False
        pid, job = os.getpid(), os.environ.get("SLURM_JOB_ID")
        name = f"process {pid} on {socket.gethostname()}" + (f", Slurm job {job[:40]}" if job else "")
        self._record = {"name": name, "token": secrets.token_hex(8), "since": time.time()} | identity(pid, self._folder)
        self.path = self._acquire()
        self._check_storage()
        self._beating = threading.Thread(target=self._beat, name="run-lock", daemon=True)
        self._beating.start()

    def check(self) -> None:
        """A holder that was frozen for longer than the lease must change nothing when it wakes."""
        if self.lost or self._released.is_set() or not self._is_newest():
            raise Failure(f"another job has taken over {self._run_dir}, or the folder was removed; this job stops")

    def release(self) -> None:
        self._released.set()
        self._beating.join(self._lease_s)
        with suppress(OSError):
            self._rewrite(released=True)

    def _acquire(self) -> Location:
        while True:
            last = max(turns(self._folder), default=0)
            if last:
                self._wait_until_gone(self._folder / str(last))
            own = self._folder / str(last + 1)
            try:
                self._create(own, beat=0)
            except FileExistsError:
                continue
            except OSError:
                with suppress(OSError):
                    if _read(own) in ({}, self._record | {"beat": 0}):
                        own.unlink()
                raise
            if max(taken := turns(self._folder)) == last + 1:
                for turn in set(taken) - {last + 1}:
                    (self._folder / str(turn)).unlink(missing_ok=True)
                return own

    def _check_storage(self) -> None:
        """The lock means nothing where a second job could create the same file, or would see no heartbeat."""
        try:
            self._create(self.path, beat=-1)
            fault = "lets a second writer create a file that exists (for S3, it ignores If-None-Match)"
        except FileExistsError:
            try:
                return self._rewrite(beat=0)
            except PermissionError:
                fault = "does not let a file be replaced"
        self.path.unlink(missing_ok=True)
        raise Refusal(
            f"the storage of {self._setting} {fault}, so two jobs could both write the run. Choose other storage, or a "
            "newer server; mount a bucket so that it allows overwriting, or name it as s3://BUCKET/PATH."
        )

    def _wait_until_gone(self, path: Location) -> None:
        first, deadline = _read(path), time.monotonic() + self._lease_s
        while (record := _read(path)) is not None and not record.get("released"):
            if (alive := is_alive(record, self._folder)) is False:
                return
            expired = time.monotonic() > deadline
            if record != first or (expired and alive):
                raise Refusal(
                    f"{self._setting} is in use by another job ({record.get('name', 'starting')!a}); "
                    f"wait for it, stop it, or choose another {self._setting.partition('=')[0]}"
                )
            if expired:
                return
            time.sleep(self._beat_s / 5)

    def _beat(self) -> None:
        for beat in count(1):
            if self._released.wait(self._beat_s):
                return
            try:
                self._rewrite(beat=beat)
                # In a bucket the write succeeds, whoever holds the lock now.
                self.lost = (isinstance(self.path, BucketPath) or self._mode == "wb") and not self._is_newest()
            except OSError as error:  # Only a missing file means a lost lock. Saving reports other lasting faults.
                self.lost = isinstance(error, FileNotFoundError)

    def _is_newest(self) -> bool:
        return max(turns(self._folder), default=0) == int(self.path.name)

    def _create(self, path: Location, **status: Any) -> None:
        if isinstance(path, BucketPath):
            return path.create(self._content(status))
        _write(path, "xb", self._content(status))

    def _rewrite(self, **status: Any) -> None:
        if isinstance(self.path, BucketPath):
            return self.path.write_bytes(self._content(status))
        try:
            _write(self.path, self._mode, self._content(status))
        except OSError as error:
            if error.errno not in _NOT_IN_PLACE:
                raise
            self._mode = "wb"
            _write(self.path, self._mode, self._content(status))

    def _content(self, status: dict[str, Any]) -> bytes:
        return json.dumps(self._record | status).encode().ljust(_RECORD_BYTES)


def _write(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:  # It is opened each time, since NFS shows other nodes a change on closing.
        file.write(content)


def _read(path: Location) -> dict[str, Any] | None:
    try:
        return parse_record(read_range(path, 0, 2 * _RECORD_BYTES))
    except FileNotFoundError:
        return None
