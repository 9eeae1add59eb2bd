"""Starts a rank as a child of its supervisor, and turns what the child does into events."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import psutil

from ..config.schema import Config
from ..storage.private import private_folder
from .caches import cache_variables
from .heartbeat import STACK_SIGNAL, START_UP, STOP_SIGNALS
from .meeting import StoreAddress
from .placement import Placement
from .stalls import describe_threads, read_threads
from .watchdog import Blame, Fault
from .wire import Message, Wire, is_loopback


@dataclass(frozen=True)
class RankSpec:
    """The supervisor pickles this for a rank, which is told nothing else."""

    main: str
    config: Config
    place: Placement
    arguments: tuple[object, ...] = ()  # `main` gets these after the config and the job.
    store_fd: int | None = None  # It is the local ranks' FileStore, or the socket on which rank 0's store listens.
    store: StoreAddress | None = None  # Only the ranks of torchrun and srun have one.
    threads_are_given: bool = field(default_factory=lambda: "OMP_NUM_THREADS" in os.environ)


class RankProcess:
    """A rank has its own session, so a signal to the job's process group reaches neither it nor its children."""

    def __init__(self, spec: RankSpec) -> None:
        self.rank, self.ended = spec.place.rank, False
        self._status: Message = {"kind": "status", "rank": self.rank, "changes": 0, "beats": 0, "phase": START_UP}
        self._stack_file, self._stack_bytes = tempfile.TemporaryFile(), None  # noqa: SIM115
        self._record_folder = ""
        near, far = socket.socketpair()
        self.wire = Wire(near)
        lifeline, self._lifeline = os.pipe()
        with far, open(lifeline, "rb"), tempfile.TemporaryFile() as spec_file:
            spec_file.write(pickle.dumps(sys.path) + pickle.dumps(spec))
            spec_file.seek(0)
            fds = [spec_file.fileno(), far.fileno(), self._stack_file.fileno(), lifeline]
            # The child inherits the mask, so a signal waits until there is a handler.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, STACK_SIGNAL))
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.rank", *map(str, fds)],
                    env=_environment(spec.place, spec.store),
                    pass_fds=fds if spec.store_fd is None else [*fds, spec.store_fd],
                    start_new_session=True,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def events(self, with_status: bool) -> list[Message]:
        exit_code = self._process.poll()  # Polling comes before reading, so that no last message is missed.
        events = []
        for message in self.wire.receive():
            if message["kind"] == "progress":
                self._status |= {**message, "kind": "status", "changes": self._status["changes"] + 1}
            else:
                events.append({**message, "rank": self.rank})
                self.ended |= message["kind"] == "ended"
        if exit_code is not None and not self.ended:
            self.ended = True
            events.append(self._death(exit_code).event(self.rank))
        if self._stack_bytes is not None:
            stack = self._stack()
            is_whole = stack and len(stack) == self._stack_bytes  # The rank has finished writing it.
            self._stack_bytes = None if is_whole else len(stack)
            if is_whole:
                events.append({"kind": "stack", "rank": self.rank, "threads": read_threads(stack)})
                # The request comes only now, since faulthandler may crash on a thread that runs while it is read.
                self.wire.send({"kind": "flight record", "folder": self._record_folder})
        if with_status and not self.ended:
            events.append({**self._status, "stopped": self._is_stopped()})
        return events

    def ask_for_stack(self, record_folder: str) -> None:
        """Asks the rank for its stack, and afterwards for its flight record, which it writes to `record_folder`."""
        self._stack_bytes, self._record_folder = 0, record_folder
        self._stack_file.truncate(0)
        self._stack_file.seek(0)
        self.signal(STACK_SIGNAL)
        self.signal(signal.SIGCONT)

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver cannot die yet.
            self._process.wait(5)
        self.wire.close()
        self._stack_file.close()
        os.close(self._lifeline)

    def _stack(self) -> str:
        return os.pread(self._stack_file.fileno(), 2**18, 0).decode(errors="replace")

    def _is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def _death(self, exit_code: int) -> Fault:
        who = f"rank {self.rank} on {os.uname().nodename}"
        if exit_code >= 0:
            return Fault(f"{who} exited with code {exit_code} before its work was done.", blame=Blame.DEATH)
        name = next((known.name for known in signal.Signals if known == -exit_code), f"signal {-exit_code}")
        message = f"{who} was killed by {name}."
        if name == "SIGKILL":
            message += " If nobody sent that, the host ran out of memory."
        if threads := read_threads(self._stack()):
            message += f"\n{describe_threads(threads)}"
        return Fault(message, blame=Blame.ABORT if name == "SIGABRT" else Blame.DEATH)


def _environment(place: Placement, store: StoreAddress | None = None) -> dict[str, str]:
    env = {"OMP_NUM_THREADS": str(place.threads(os.environ)), **os.environ}
    env |= {name.upper(): str(value) for name, value in asdict(place).items() if name != "launcher"}
    if "PYTORCH_CUDA_ALLOC_CONF" not in env:  # Buffers change size with the documents, and would fragment a GPU.
        env.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # Torch reads these when it makes a group. Start events tell a GPU that hangs from those that wait for it.
    env.setdefault("TORCH_FR_BUFFER_SIZE", env.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))
    env.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")
    # Several compilers ignore their cache's variable for some files, and take a fixed name in the temporary folder.
    folder = private_folder(env)
    env |= cache_variables(env, folder) | {"TMPDIR": str(folder)}
    if not store or is_loopback(store.host):  # The whole job is on this machine.
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return env
