"""Two network namespaces of the user's own, joined by a veth pair whose rate can be set."""

import getpass
import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from typing import Self

INTERFACE = "slow0"  # Both ends have this name.
PROGRAMS = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "tc": "iproute2"}
NAMESPACES = "unprivileged user and network namespaces, which `unshare -rn true` tests"
# The bucket holds a few of TCP's largest segments, and the queue is long enough that none is dropped.
BUCKET = "burst 128kb limit 32mb"


class Unavailable(Exception):
    """Its text says what the machine lacks."""


class Link:
    """The namespaces have no names. They go with their last process, so nothing is left even after a kill."""

    def __init__(self) -> None:
        path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
        self._programs = {name: found for name in PROGRAMS if (found := shutil.which(name, path=path))}
        if missing := [
            f"`{name}` (from {package})" for name, package in PROGRAMS.items() if name not in self._programs
        ]:
            raise Unavailable(f"a slow link needs {', '.join(missing)}.")
        with ExitStack() as stack:
            near = _hold(stack, [self._programs["unshare"], "--user", "--map-root-user", "--net"])
            self._ends = near, _hold(stack, [*self._entering(near), self._programs["unshare"], "--net"])
            pair = f"link add name {INTERFACE} type veth peer name {INTERFACE} netns {self._ends[1]}"
            self._run(near, "ip", pair, "the kernel's veth driver")
            for number, end in enumerate(self._ends, 1):
                self._run(end, "ip", f"address add 10.0.0.{number}/30 dev {INTERFACE}")
                for name in "lo", INTERFACE:
                    self._run(end, "ip", f"link set dev {name} up")
            self.throttle(1)  # A kernel without tbf is then refused before any rank starts.
            self.throttle(0)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def wrappers(self) -> list[list[str]]:
        """A command that follows one of these runs at that end. The user's name keeps the compiler's cache theirs."""
        settings = f"GLOO_SOCKET_IFNAME={INTERFACE}", f"LOGNAME={getpass.getuser()}"
        return [[*self._entering(end), "env", *settings] for end in self._ends]

    def throttle(self, mbit_per_s: int) -> None:
        """Sets the rate of each direction. 0 lifts the limit."""
        for end in self._ends:
            if mbit_per_s:
                queue = f"tbf rate {mbit_per_s}mbit {BUCKET}"
                self._run(end, "tc", f"qdisc replace dev {INTERFACE} root {queue}", "the kernel's tbf queue")
            else:
                self._run(end, "tc", f"qdisc replace dev {INTERFACE} root pfifo")

    def sent_bytes(self) -> int:
        """Adds up what both ends have sent so far, headers included."""
        shown = (self._run(end, "ip", f"-json -statistics link show dev {INTERFACE}") for end in self._ends)
        return sum(json.loads(each)[0]["stats64"]["tx"]["bytes"] for each in shown)

    def _entering(self, process: int) -> list[str]:
        return [self._programs["nsenter"], f"--target={process}", "--user", "--net", "--preserve-credentials"]

    def _run(self, end: int, program: str, arguments: str, needs: str = NAMESPACES) -> str:
        command = [*self._entering(end), self._programs[program], *arguments.split()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"a slow link needs {needs}. `{program} {arguments}` said: {done.stderr.strip()}")
        return done.stdout


def _hold(stack: ExitStack, unshare: list[str]) -> int:
    """Starts a process that keeps a namespace until its input closes, and gives its id once it is inside."""
    pipe, command = subprocess.PIPE, [*unshare, "sh", "-c", "echo inside; exec cat"]
    process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True))
    assert process.stdout and process.stderr
    if not process.stdout.readline():
        raise Unavailable(f"a slow link needs {NAMESPACES}. It said: {process.stderr.read().strip()}")
    return process.pid
