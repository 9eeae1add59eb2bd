"""Lets only one job at a time use a run's folder.

`flock` cannot decide this: on cluster filesystems it may be absent, local to a node, or outlive a dead node. So the
holder keeps changing a file, and a newcomer watches it. Holders take turns by creating the next numbered file,
which only one of them can do.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Failure, Refusal
from .holder import FOLDER, identity, is_alive, parse_record, turns

BEAT_S = 1.0
LEASE_S = 20.0  # A holder on another node that is silent for this long counts as dead.
_RECORD_BYTES = 1024  # The size is fixed, so that a heartbeat overwrites in place and works on a full disk.


class RunLock:
    def __init__(self, run_dir: Path, lease_s: float = LEASE_S, beat_s: float = BEAT_S) -> None:
        self._run_dir, self._folder, self._lease_s, self._beat_s = run_dir, run_dir / FOLDER, lease_s, beat_s
        self._folder.mkdir(parents=True, exist_ok=True)
        self._released, self.lost = threading.Event(), False
        pid, job = os.getpid(), os.environ.get("SLURM_JOB_ID")
        name = f"process {pid} on {socket.gethostname()}" + (f", Slurm job {job[:40]}" if job else "")
        self._record = {"name": name} | identity(pid, self._folder)
        self.path = self._acquire()
        self._beating = threading.Thread(target=self._beat, name="run-lock", daemon=True)
        self._beating.start()

    def check(self) -> None:
        """A holder that was frozen for longer than the lease must change nothing when it wakes."""
        if self.lost or self._released.is_set() or max(turns(self._folder), default=0) != int(self.path.name):
            raise Failure(f"another job has taken over {self._run_dir}, or the folder was removed; this job stops")

    def release(self) -> None:
        self._released.set()
        self._beating.join(self._lease_s)
        with suppress(OSError):
            self._write(self.path, "r+b", released=True)

    def _acquire(self) -> Path:
        while True:
            last = max(turns(self._folder), default=0)
            if last:
                self._wait_until_gone(self._folder / str(last))
            own = self._folder / str(last + 1)
            try:
                self._write(own, "xb", beat=0)
            except FileExistsError:
                continue
            except OSError:
                own.unlink(missing_ok=True)
                raise
            if max(taken := turns(self._folder)) == last + 1:
                for turn in set(taken) - {last + 1}:
                    (self._folder / str(turn)).unlink(missing_ok=True)
                return own

    def _wait_until_gone(self, path: Path) -> None:
        first, deadline = _read(path), time.monotonic() + self._lease_s
        while (record := _read(path)) is not None and not record.get("released"):
            if (alive := is_alive(record, self._folder)) is False:
                return
            expired = time.monotonic() > deadline
            if record != first or (expired and alive):
                raise Refusal(
                    f"run.dir={self._run_dir} is in use by another job ({record.get('name', 'starting')!a}); "
                    "wait for it, stop it, or choose another run.dir"
                )
            if expired:
                return
            time.sleep(self._beat_s / 5)

    def _beat(self) -> None:
        for beat in count(1):
            if self._released.wait(self._beat_s):
                return
            try:
                self._write(self.path, "r+b", beat=beat)
                self.lost = False
            except OSError as error:  # Only a missing file means a lost lock. Saving reports other lasting faults.
                self.lost = isinstance(error, FileNotFoundError)

    def _write(self, path: Path, mode: str, **status: Any) -> None:
        with path.open(mode) as file:  # It is opened each time, since NFS shows other nodes a change on closing.
            file.write(json.dumps(self._record | status).encode().ljust(_RECORD_BYTES))


def _read(path: Path) -> dict[str, Any] | None:
    try:
        with path.open("rb") as file:
            return parse_record(file.read(2 * _RECORD_BYTES))
    except FileNotFoundError:
        return None
