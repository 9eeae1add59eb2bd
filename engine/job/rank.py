"""Runs a rank, from a fresh interpreter to its exit. Torch is imported late, since a signal may come at any moment."""

import faulthandler
import fcntl
import gc
import io
import os
import pickle
import pkgutil
import re
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict
from typing import NoReturn

from ...parallel_state.errors import Failure
from .heartbeat import STACK_SIGNAL, START_UP, STOP_SIGNALS, Heartbeat
from .watchdog import Blame, Fault
from .wire import Wire

LOST_PEER = re.compile(
    r"Connection (closed|reset|refused|was likely closed)|Broken pipe|Socket (unexpectedly )?closed"
    r"|remote process exited|NCCL communicator was aborted"
)
MAX_ERROR_CHARACTERS = 100_000


def main(spec_fd: int, wire_fd: int, stack_fd: int, lifeline_fd: int) -> NoReturn:
    _die_with_supervisor(lifeline_fd)
    for fd in (wire_fd, stack_fd, lifeline_fd):
        os.set_inheritable(fd, False)
    wire = Wire(socket.socket(fileno=wire_fd))
    heartbeat = Heartbeat(wire)
    for number in STOP_SIGNALS:
        signal.signal(number, heartbeat.request_stop)
    faulthandler.enable(stack_fd)
    faulthandler.register(STACK_SIGNAL, stack_fd)  # The handler is in C, so it answers while the GIL is held.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOP_SIGNALS, STACK_SIGNAL))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A rank may be killed at any moment.
    fault = None
    try:
        _run(spec_fd, wire, heartbeat)
    except BaseException as error:
        fault = _describe(error, int(os.environ["RANK"]))
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    wire.send({"kind": "ended", "fault": fault and asdict(fault), "stop_requested": heartbeat.stop_requested})
    os._exit(fault.exit_code if fault else 0)  # An ordinary exit would wait for threads that are stuck in collectives.


def _die_with_supervisor(lifeline_fd: int) -> None:
    """When the pipe's other end closes, the kernel kills this rank and its children, whatever state they are in."""
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    lifeline = select.poll()
    lifeline.register(lifeline_fd)
    if lifeline.poll(0):
        os._exit(1)


def _run(spec_fd: int, wire: Wire, heartbeat: Heartbeat) -> None:
    with heartbeat.long_phase(START_UP):
        with open(spec_fd, "rb") as file:  # This process's parent wrote it, so it is safe to unpickle.
            sys.path[:] = pickle.load(file)
            spec = pickle.load(file)
        gc.disable()  # The imports make a million objects that live for good, so no collection need ever walk them.
        from .rendezvous import join, leave

        job = join(spec, wire, heartbeat)
        program = pkgutil.resolve_name(spec.main)
        gc.freeze()
        gc.enable()
    program(spec.config, job, *spec.arguments)
    leave(job)


def _describe(error: BaseException, rank: int) -> Fault:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    blame = Blame.ECHO if _lost_a_peer(error) else Blame.ERROR
    if isinstance(error, Failure):
        return Fault(str(error)[:MAX_ERROR_CHARACTERS], error.exit_code, blame)
    return Fault(f"rank {rank} failed:\n{trace[-MAX_ERROR_CHARACTERS:].rstrip()}", blame=blame)


def _lost_a_peer(error: BaseException) -> bool:
    """Torch reports a lost peer as a RuntimeError, which the program may have wrapped."""
    return any(isinstance(e, RuntimeError) and LOST_PEER.search(str(e)) for e in (error, error.__cause__))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
