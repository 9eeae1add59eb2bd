"""Finds out which transports NCCL took. It says so only in its log, and falls back to TCP without a warning."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from .facts import Transports

# NCCL logs a line for each connection. `Using network Socket` alone means nothing: a job on one node says that too.
CONNECTION = re.compile(r"NCCL INFO Channel \d.* via (?:(P2P|SHM)|(NET/[^/\n]+)/\d+(?:\(\d+\))?(/GDRDMA)?)")
LIBFABRIC_ON_TCP = re.compile(r"NET/OFI Selected provider is (tcp|sockets)\b", re.IGNORECASE)
CLUE = re.compile(
    r"NET/IB : No device found|Failed to open libibverbs\S*|NET/OFI [\w -]*failed"
    r"|NCCL_(IB_DISABLE|IB_HCA|NET|NET_PLUGIN) set (by environment )?to \S+"
)


def logging_variables(env: Mapping[str, str], folder: str) -> dict[str, str]:
    """Returns variables that must be set before NCCL starts. A user's own NCCL_DEBUG_FILE is kept."""
    file = env.get("NCCL_DEBUG_FILE") or f"{folder.replace('%', '%%')}/nccl-%p.log"
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV", "NCCL_DEBUG_FILE": file}


def own_transports() -> Transports | None:
    """Returns None if this process's log cannot be read."""
    fields = {"%": "%", "h": os.uname().nodename.partition(".")[0], "p": str(os.getpid())}
    path = Path(re.sub(r"%([%hp])", lambda match: fields[match[1]], os.environ.get("NCCL_DEBUG_FILE", "")))
    with suppress(OSError):
        if path.is_file():
            with path.open(errors="replace") as lines:
                return read_transports(lines)
    return None


def read_transports(lines: Iterable[str]) -> Transports:
    used, clues, libfabric_on_tcp = set(), {}, False
    for line in lines:
        if connection := CONNECTION.search(line):
            used.add("".join(connection.groups("")))
        elif clue := LIBFABRIC_ON_TCP.search(line) or CLUE.search(line):
            libfabric_on_tcp |= clue.re is LIBFABRIC_ON_TCP
            clues[clue[0].rstrip(".")] = None
    tcp = "NET/Socket" in used or (libfabric_on_tcp and any(name.startswith("NET/") for name in used))
    return Transports(frozenset(used), tcp, tuple(clues))
