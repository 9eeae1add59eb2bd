"""Decides when a job is over and whose fault it was. It sees only events and a clock that its caller advances."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from .heartbeat import START_UP
from .stacks import Threads, describe_threads, place_of, waits_for_peers
from .stall_blame import Progress, describe_wait, find_waits, name_ranks
from .wire import Message

STATUS_EVERY_S = 0.5
UNWIND_S = 3  # after a fault, for the other ranks to close their logs and tell what they saw
STACKS_S = 2  # for the ranks to show their stacks and flight records
MOST_WAITS = 5  # that a message lists
LEAST_SILENCE_S = 5  # a busy node may be this late without being lost


class Blame(IntEnum):
    """Of several faults, the lowest is shown; of equal ones, the first."""

    INTERRUPT = 0
    DEATH = 1
    ERROR = 2
    ABORT = 3  # gloo and NCCL may abort a rank whose peer has gone
    ECHO = 4  # "connection closed"


@dataclass(frozen=True)
class Fault:
    message: str
    exit_code: int = 1
    blame: Blame = Blame.ERROR


@dataclass
class _Rank:
    changes: int = 0
    beats: int = 0
    phase: str = START_UP
    alive_at: float | None = None  # None until its supervisor first reports
    stopped: bool = False
    threads: Threads = field(default_factory=list)
    record: Progress | None = None
    record_folder: str | None = None  # empty if it could not be written


class Watchdog:
    """The job is stalled when no rank makes progress, for a rank that waits on a working peer is not at fault."""

    def __init__(self, ranks: Iterable[int], timeout_s: float, long_timeout_s: float) -> None:
        self.over = False
        self._running = {rank: _Rank() for rank in ranks}
        self._timeout_s, self._long_timeout_s = timeout_s, max(timeout_s, long_timeout_s)
        self._now = self._progress_at = 0.0
        self._deadline: float | None = None
        self._faults: list[Fault] = []
        self._stall = ""

    @property
    def wants_stacks(self) -> bool:
        return bool(self._stall)

    @property
    def fault(self) -> Fault | None:
        return min(self._faults, key=lambda fault: fault.blame, default=None)

    def hear(self, event: Message) -> None:
        seen = self._running.get(event["rank"])
        if seen is None:
            return
        if event["kind"] == "stack":
            seen.threads = event["threads"]
        elif event["kind"] == "flight record":
            seen.record = event["progress"]
        elif event["kind"] == "flight record kept":
            seen.record_folder = event["folder"]
        elif self._stall:  # asking for stacks wakes stopped ranks, and what follows from that is not the cause
            return
        elif event["kind"] == "status":
            if event["changes"] != seen.changes:
                self._progress_at = self._now
            if not event["stopped"] or seen.alive_at is None:
                seen.alive_at = self._now
            seen.changes, seen.beats, seen.phase, seen.stopped = (
                event[key] for key in ("changes", "beats", "phase", "stopped")
            )
        elif event["kind"] == "ended":
            del self._running[event["rank"]]
            self._progress_at = self._now
            if event["fault"]:
                self._faults.append(Fault(**event["fault"]))
                self._deadline = self._deadline or self._now + UNWIND_S

    def advance(self, seconds: float) -> None:
        self._now += seconds
        late = self._deadline is not None and self._now >= self._deadline
        if self._stall:
            if late or all(seen.record_folder is not None for seen in self._running.values()):
                self.over, self._faults = True, [Fault(self._explain_stall())]
        elif late or not self._running or any(fault.blame == Blame.INTERRUPT for fault in self._faults):
            self.over = True
        elif not self._faults and (stall := self._find_stall()):
            self._stall, self._deadline = stall, self._now + STACKS_S

    def _find_stall(self) -> str:
        """Which limit has passed, if one has."""
        idle_s = self._now - self._progress_at - 2 * STATUS_EVERY_S
        phase = next((seen.phase for seen in self._running.values() if seen.phase), "")
        # No phase excuses a stopped process or a silent node.
        frozen = any(self._silence_s(seen) > max(self._timeout_s, LEAST_SILENCE_S) for seen in self._running.values())
        if frozen or (idle_s > self._timeout_s and (not phase or self._long_timeout_s == self._timeout_s)):
            return f"no progress for {self._timeout_s:g} s (run.timeout_s)"
        if idle_s > self._long_timeout_s:
            return f"no progress for {self._long_timeout_s:g} s in {phase} (run.long_timeout_s)"
        return ""

    def _silence_s(self, seen: _Rank) -> float:
        return 0 if seen.alive_at is None else self._now - seen.alive_at

    def _explain_stall(self) -> str:
        places = {rank: place_of(seen.threads[0]) for rank, seen in self._running.items() if seen.threads}
        crowds = Counter(places.values())
        records = {rank: seen.record for rank, seen in self._running.items() if seen.record}
        # A stopped rank was woken for its stack, so the records show what followed, and not the stall.
        waits = [] if any(seen.stopped for seen in self._running.values()) else find_waits(records)
        in_a_wait = {rank for wait in waits for rank in wait.waiting}
        awaited = {rank for wait in waits for rank in wait.absent} - in_a_wait

        def blame_order(rank: int) -> tuple[int, ...]:
            """The lowest is named: a rank that is stopped or silent, then one that others wait for, then the rest."""
            seen = self._running[rank]
            if seen.stopped or not seen.threads:
                return (0, not seen.stopped)
            waiting = [waits_for_peers(thread) for thread in seen.threads]
            # Gloo records no sends, so an awaited rank whose stack shows it waiting may be another's victim.
            if rank in awaited and (records[rank]["device_is_behind"] or not waiting[0]):
                return (1,)
            return (
                2,
                rank in in_a_wait,
                waiting[0],
                rank not in awaited,
                any(waiting),
                seen.beats,
                crowds[places[rank]],
            )

        scores = {rank: blame_order(rank) for rank in self._running}
        least = min(scores.values())
        stalled = [rank for rank, score in scores.items() if score == least]
        first = self._running[stalled[0]]
        lines = [f"{name_ranks(stalled)} stalled: {self._stall}."]
        waits.sort(key=lambda wait: (set(wait.absent).isdisjoint(stalled), -len(wait.waiting)))
        lines += map(describe_wait, waits[:MOST_WAITS])
        if stalled[0] in awaited and records[stalled[0]]["device_is_behind"]:
            lines.append(f"The GPU of rank {stalled[0]} has not reached the collectives that its host launched.")
        if folder := next((seen.record_folder for seen in self._running.values() if seen.record_folder), None):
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
