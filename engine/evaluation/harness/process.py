"""Starts the harness's process and talks to it. Its messages are JSON objects, each with a `kind`."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any

import psutil

from ....parallel_state.errors import Failure
from ...config.data import DataConfig
from ...config.evaluation import EvalConfig
from ...config.schema import TokenizerSource
from ...job.heartbeat import STOP_SIGNALS

WAIT_S = 0.5
BUSY_CPU_S = 0.05  # The process has made progress whenever it has used this much more.
LOG_TAIL_BYTES = 2000
# The harness would otherwise fork for each CPU of the node, and `datasets` would report each use to a server.
_VARIABLES = {"DISABLE_MULTIPROC": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TQDM_DISABLE": "1"}
_VARIABLES |= {"CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class HarnessSpec:
    """Tells the harness's process all that it needs to know of a run."""

    settings: EvalConfig
    data: DataConfig  # It has no sources.
    tokenizer: TokenizerSource
    vocab_size: int
    stop_ids: list[int]  # The model ends a text with these.
    dp_size: int
    offline: bool
    is_trial: bool  # The tasks are only checked and fetched, and never scored.


class HarnessProcess:
    """`tick` is called while the process works, so that the watchdog takes only an idle one for a stall."""

    def __init__(self, spec: HarnessSpec, tick: Callable[[], None]) -> None:
        self._tick, self._cpu_s, self._log = tick, 0.0, tempfile.TemporaryFile()  # noqa: SIM115
        self._pipe, theirs = Pipe()
        variables = _VARIABLES | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        variables |= {"HF_HUB_OFFLINE": "1"} if spec.offline else {}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # It inherits this, and leaves them to the ranks.
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._send(pickle.dumps(spec))

    def send(self, message: Any) -> None:
        self._send(json.dumps(message).encode())

    def poll(self) -> str | None:
        """Returns the next message as text, if one comes within a moment."""
        try:
            if self._pipe.poll(WAIT_S):
                self._tick()
                return self._pipe.recv_bytes().decode()
        except (EOFError, OSError):
            raise Failure(self._death()) from None
        with suppress(psutil.Error):
            if (cpu_s := sum(psutil.Process(self._process.pid).cpu_times()[:4])) > self._cpu_s + BUSY_CPU_S:
                self._cpu_s = cpu_s
                self._tick()
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self._log.close()

    def _send(self, content: bytes) -> None:
        with suppress(OSError):  # The next poll tells why it is gone.
            self._pipe.send_bytes(content)

    def _death(self) -> str:
        if (code := self._process.wait()) == -signal.SIGKILL:
            return "the harness's process was killed. If host memory ran out, name fewer tasks in eval.tasks."
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        return f"the harness's process ended with exit code {code}:\n{self._log.read().decode(errors='replace')}"
