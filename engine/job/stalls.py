"""Explains a stall: who waits for whom, by the ranks' stacks and the summaries of their flight records.

A heartbeat only says that a host has launched its work. The record also says how far the GPU has come.
"""

import linecache
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import TypedDict

from .heartbeat import START_UP

Frame = tuple[str, int, str]  # It holds a file, a line and a function.
Threads = list[list[Frame]]  # The main thread comes first, and in each thread the innermost frame.

# On a GPU a collective returns at once, and the rank waits wherever it next needs a result.
WAITING_CALL = re.compile(r"\.(wait|item|tolist|cpu|synchronize|run_backward)\(|wait_tensor")
# A rank also waits in the launch of a compiled kernel, once the GPU's queue is full.
WAITING_FILE = re.compile(r"/torch/(distributed/|_inductor/runtime/static_\w+_launcher)|/triton/backends/nvidia/driver")
PLUMBING = re.compile(r"/torch/|/(threading|queue|concurrent/futures/\w+)\.py$")
RECORD_THREAD = "/job/flight_record.py"  # Every rank has this thread, which only waits for its supervisor.
MAX_FRAMES = 30
MOST_WAITS = 5  # A message lists no more than these.


class Operation(TypedDict):
    """Describes a collective, a send or a receive that a rank has joined, and that has not finished."""

    group: str  # This is torch's name for the group, which all its ranks share.
    axis: str
    size: int
    name: str
    number: int  # It counts the group's collectives.
    peer: int | None  # This global rank is at the other end of a send or a receive.


class Progress(TypedDict):
    """Summarises one rank's flight record."""

    joined: dict[str, int]  # It maps each group to the number of the last collective that the rank has joined.
    waits_in: list[Operation]  # It has each group's oldest collective, and each peer's oldest send and receive.
    device_is_behind: bool  # The GPU has not reached all that its host has launched.


@dataclass(frozen=True)
class Wait:
    operation: Operation
    waiting: list[int]
    absent: list[int]  # Their records show that they have not joined.
    unknown: int  # This many of the other ranks gave no record.


@dataclass
class RankState:
    """Holds what the watchdog has heard of one rank."""

    changes: int = 0
    beats: int = 0
    phase: str = START_UP
    alive_at: float | None = None  # It is None until the rank's supervisor first reports.
    stopped: bool = False
    threads: Threads = field(default_factory=list)
    record: Progress | None = None
    record_folder: str | None = None  # It is empty if the record could not be written.


def explain_stall(ranks: dict[int, RankState], limit: str) -> str:
    places = {rank: _place_of(seen.threads[0]) for rank, seen in ranks.items() if seen.threads}
    crowds = Counter(places.values())
    records = {rank: seen.record for rank, seen in ranks.items() if seen.record}
    # A stopped rank was woken for its stack, so the records show what followed, and not the stall.
    waits = [] if any(seen.stopped for seen in ranks.values()) else _find_waits(records)
    in_a_wait = {rank for wait in waits for rank in wait.waiting}
    awaited = {rank for wait in waits for rank in wait.absent} - in_a_wait

    def blame_order(rank: int) -> tuple[int, ...]:
        """The lowest is blamed: a rank that is stopped or silent, then one that others wait for, then the rest."""
        seen = ranks[rank]
        if seen.stopped or not seen.threads:
            return (0, not seen.stopped)
        waiting = [waits_for_peers(thread) for thread in seen.threads]
        # Gloo records no sends, so an awaited rank whose stack shows it waiting may be another's victim.
        if rank in awaited and (records[rank]["device_is_behind"] or not waiting[0]):
            return (1,)
        return (2, rank in in_a_wait, waiting[0], rank not in awaited, any(waiting), seen.beats, crowds[places[rank]])

    scores = {rank: blame_order(rank) for rank in ranks}
    least = min(scores.values())
    stalled = [rank for rank, score in scores.items() if score == least]
    first = ranks[stalled[0]]
    lines = [f"{name_ranks(stalled)} stalled: {limit}."]
    waits.sort(key=lambda wait: (set(wait.absent).isdisjoint(stalled), -len(wait.waiting)))
    lines += map(_describe_wait, waits[:MOST_WAITS])
    if stalled[0] in awaited and records[stalled[0]]["device_is_behind"]:
        lines.append(f"The GPU of rank {stalled[0]} has not reached the collectives that its host launched.")
    if folder := next((seen.record_folder for seen in ranks.values() if seen.record_folder), None):
        lines.append(f"The flight records are in {folder}.")
    if first.stopped:
        lines.append("The process was stopped, as by SIGSTOP.")
    if first.threads:
        lines += [f"The stack of rank {stalled[0]} (most recent call last):", describe_threads(first.threads)]
    else:
        lines.append("It gave no stack: its node may be down, or the process stuck in the kernel.")
    others = {rank: place for rank, place in places.items() if scores[rank] != least}
    for place, _ in Counter(others.values()).most_common(5):
        lines.append(f"In {place}: {name_ranks([rank for rank in others if others[rank] == place])}.")
    return "\n".join(lines)


def _find_waits(records: dict[int, Progress]) -> list[Wait]:
    members: dict[str, list[int]] = {}
    found: dict[tuple[object, ...], tuple[Operation, list[int]]] = {}
    for rank, progress in sorted(records.items()):
        for group in progress["joined"]:
            members.setdefault(group, []).append(rank)
        for operation in progress["waits_in"]:
            key = (*operation.values(), None if operation["peer"] is None else rank)
            found.setdefault(key, (operation, []))[1].append(rank)
    waits = []
    for operation, waiting in found.values():
        group, peer = operation["group"], operation["peer"]
        if peer is None:
            absent = [rank for rank in members[group] if records[rank]["joined"][group] < operation["number"]]
            unknown = operation["size"] - len(members[group])
        else:
            absent = [peer] if peer in records and not _answers(records[peer], operation, waiting[0]) else []
            unknown = int(peer not in records)
        waits.append(Wait(operation, waiting, absent, unknown))
    return waits


def _answers(peer: Progress, operation: Operation, rank: int) -> bool:
    other_end = (operation["group"], "recv" if operation["name"] == "send" else "send", rank)
    return any((own["group"], own["name"], own["peer"]) == other_end for own in peer["waits_in"])


def _describe_wait(wait: Wait) -> str:
    operation, waiting = wait.operation, name_ranks(wait.waiting)
    number = f" number {operation['number']}" * (operation["peer"] is None)
    what = f"{operation['name']}{number} of the {operation['axis']} group"
    if wait.absent:
        cause = f"{name_ranks(wait.absent)} did not join it"
    elif wait.unknown:
        cause = f"{wait.unknown} of its ranks gave no record"
    else:
        cause = "no rank is missing, so suspect the network, or calls that do not match"
    return f"Waiting in {what}: {waiting}; {cause}."


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def read_threads(dump: str) -> Threads:
    blocks = re.split(r"^(?:Current thread|Thread) 0x.*$", dump, flags=re.MULTILINE)[1:]
    frames = [re.findall(r'^  File "(.*)", line (\d+) in (.*)$', block, flags=re.MULTILINE) for block in blocks]
    threads = [[(file, int(line), name) for file, line, name in thread] for thread in reversed(frames) if thread]
    return [thread for thread in threads if not any(file.endswith(RECORD_THREAD) for file, _, _ in thread)]


def waits_for_peers(thread: list[Frame]) -> bool:
    file, line, _ = next((frame for frame in thread if not frame[0].endswith("/torch/_ops.py")), thread[0])
    return bool(WAITING_FILE.search(file) or WAITING_CALL.search(linecache.getline(file, line)))


def describe_threads(threads: Threads) -> str:
    lines = []
    for file, line, name in reversed(threads[0][:MAX_FRAMES]):
        lines.append(f'  File "{file}", line {line}, in {name}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    helpers = dict.fromkeys(map(_place_of, threads[1:]))
    return "\n".join(lines + [f"  Another thread is in {place}" for place in helpers])


def _place_of(thread: list[Frame]) -> str:
    """Names the innermost frame outside torch and the threading modules, which says what the thread is doing."""
    file, line, name = next((frame for frame in thread if not PLUMBING.search(frame[0])), thread[0])
    return f"{name} ({file}:{line})"
