"""Decides when a job is over and whose fault it was. It sees only events and a clock that its caller advances."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import IntEnum

from .stalls import RankState, explain_stall
from .wire import Message

STATUS_EVERY_S = 0.5
UNWIND_S = 3  # After a fault, the other ranks get this long to close their logs and report.
STACKS_S = 2  # The ranks get this long to send their stacks and flight records.
LEAST_SILENCE_S = 5  # A busy node may be this late without being lost.


class Blame(IntEnum):
    """Of several faults, the lowest is shown. Of equal ones, the first is."""

    INTERRUPT = 0
    DEATH = 1
    ERROR = 2
    ABORT = 3  # Gloo and NCCL may abort a rank whose peer has gone.
    ECHO = 4  # An error such as "connection closed" only follows from another.


@dataclass(frozen=True)
class Fault:
    message: str
    exit_code: int = 1
    blame: Blame = Blame.ERROR

    def event(self, rank: int) -> Message:
        return {"kind": "ended", "rank": rank, "fault": asdict(self)}


class Watchdog:
    """The job is stalled when no rank makes progress, for a rank that waits on a working peer is not at fault."""

    def __init__(self, ranks: Iterable[int], timeout_s: float, long_timeout_s: float) -> None:
        self.over = False
        self._running = {rank: RankState() for rank in ranks}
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
        elif self._stall:  # Asking for stacks wakes stopped ranks, and what follows from that is not the cause.
            return
        elif event["kind"] == "status":
            if event["changes"] != seen.changes:
                self._progress_at = self._now
            if not event["stopped"] or seen.alive_at is None:
                seen.alive_at = self._now
            seen.changes, seen.beats = event["changes"], event["beats"]
            seen.phase, seen.stopped = event["phase"], event["stopped"]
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
                self.over, self._faults = True, [Fault(explain_stall(self._running, self._stall))]
        elif late or not self._running or any(fault.blame == Blame.INTERRUPT for fault in self._faults):
            self.over = True
        elif not self._faults and (stall := self._find_stall()):
            self._stall, self._deadline = stall, self._now + STACKS_S

    def _find_stall(self) -> str:
        """Describes the limit that has passed, if one has."""
        idle_s = self._now - self._progress_at - 2 * STATUS_EVERY_S
        phase = next((seen.phase for seen in self._running.values() if seen.phase), "")
        # No phase excuses a stopped process or a silent node.
        silences = (self._now - seen.alive_at for seen in self._running.values() if seen.alive_at is not None)
        frozen = max(silences, default=0) > max(self._timeout_s, LEAST_SILENCE_S)
        if frozen or (idle_s > self._timeout_s and (not phase or self._long_timeout_s == self._timeout_s)):
            return f"no progress for {self._timeout_s:g} s (run.timeout_s)"
        if idle_s > self._long_timeout_s:
            return f"no progress for {self._long_timeout_s:g} s in {phase} (run.long_timeout_s)"
        return ""
