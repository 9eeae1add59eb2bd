"""The supervisor is the ranks' parent: it starts them, passes signals on, watches them, and leaves none behind.

It is a process apart, without torch, so that it works when a rank holds the GIL, is stopped, or is dead.
"""

import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack

from ...parallel_state.errors import Failure, Refusal
from ..config.run import RunConfig
from ..config.schema import Config
from .coordinator import RANK_0_IS_GONE, Coordinator
from .heartbeat import STOP_SIGNALS, CtrlC
from .meeting import Meeting
from .placement import Placement
from .process import RankProcess, RankSpec
from .report import show_error
from .status import Status, tell_keeper
from .watchdog import LEAST_SILENCE_S, STATUS_EVERY_S, Blame, Fault, Watchdog
from .wire import Wire

TICK_S = 0.1
INTERRUPTED = Fault("interrupted by a second Ctrl-C.", exit_code=128 + signal.SIGINT, blame=Blame.INTERRUPT)
OnError = Callable[[str], None]


def run_local(main: str, config: Config, nproc: int, on_error: OnError, arguments: tuple[object, ...]) -> bool:
    """Runs the whole job on this machine. Returns whether it was asked to stop."""
    _allow_many_files()
    places = [Placement(rank=n, world_size=nproc, local_rank=n, local_world_size=nproc) for n in range(nproc)]
    with tempfile.TemporaryFile() as store:  # It has no name, so even SIGKILL leaves nothing behind.
        supervisor = Supervisor([RankSpec(main, config, place, arguments, store.fileno()) for place in places])
        fault = supervisor.run()
    if fault:
        on_error(fault.message)
        error = (Refusal if fault.exit_code == Refusal.exit_code else Failure)(fault.message)
        error.exit_code = fault.exit_code
        raise error
    return supervisor.stopping


def run_joined(main: str, config: Config, place: Placement, on_error: OnError, arguments: tuple[object, ...]) -> bool:
    """Runs one rank of a job that torchrun or srun started. If it fails, every rank exits with the same code.

    Returns whether this rank was asked to stop, or on rank 0 whether any was.
    """
    _allow_many_files()
    stopping = False
    with ExitStack() as held:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # They wait until there is a rank to get them.
        held.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        meeting = Meeting(config.run, config.eval.dir, place, held)
        try:
            store = meeting.host() if place.rank == 0 else meeting.attend()
        except Failure as failure:
            fault = Fault(str(failure), failure.exit_code)
        else:
            spec = RankSpec(main, config, place, arguments, meeting.store_fd, store)
            supervisor = Supervisor([spec], meeting.coordinator, meeting.uplink)
            fault, stopping = supervisor.run(), supervisor.stopping
        if fault and fault.exit_code == Refusal.exit_code:
            tell_keeper(Status.REFUSED)
        if fault and fault.message:
            if place.rank == 0:
                on_error(fault.message)
            show_error(fault.message, first=place.rank <= 1)  # Rank 1 has a message only if rank 0 is lost.
        if meeting.coordinator:  # The verdict comes last, since the first exit makes the launcher kill the rest.
            meeting.coordinator.tell_all({"kind": "verdict", "exit_code": fault.exit_code if fault else 0})
    if fault:
        raise SystemExit(fault.exit_code)
    return stopping


def agreed(answer: str, run: RunConfig) -> str:
    """Returns rank 0's `answer` to all supervisors of a job, which may each see another state of the run's folder."""
    if not (place := Placement.from_environment(os.environ)):
        return answer
    _allow_many_files()
    with ExitStack() as held:
        meeting = Meeting(run, None, place, held, answer=answer)
        meeting.host() if place.rank == 0 else meeting.attend()
        return meeting.answer


def _allow_many_files() -> None:
    """The coordinator needs a socket a rank, and a rank one for each peer in each gloo group. Ranks inherit this."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


class Supervisor:
    """Watches its own ranks and the coordinator's. With an uplink, it leaves the watching to rank 0's supervisor."""

    def __init__(
        self, specs: list[RankSpec], coordinator: Coordinator | None = None, uplink: Wire | None = None
    ) -> None:
        self._specs, self._coordinator, self._uplink = specs, coordinator, uplink
        self._place, run = specs[0].place, specs[0].config.run
        ranks = range(self._place.world_size) if coordinator else [each.place.rank for each in specs]
        self._watchdog = Watchdog(ranks, run.timeout_s, run.long_timeout_s)
        self._ranks: list[RankProcess] = []
        self._uplink_silence_s, self._most_silence_s = 0.0, max(run.timeout_s, LEAST_SILENCE_S)
        self._ctrl_c = CtrlC(self._place.rank)
        self.stopping = self._interrupted = self._asked_for_stacks = False
        # Workers must not outlive torchrun. Ranks that were started by hand may well outlive their shell.
        self._parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def run(self) -> Fault | None:
        with ExitStack() as cleanup:
            handlers = {signal.SIGTSTP: self._suspend} | dict.fromkeys(STOP_SIGNALS, self._request_stop)
            for number, handler in handlers.items():
                cleanup.callback(signal.signal, number, signal.signal(number, handler))
            mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            cleanup.callback(self._end_ranks)
            for spec in self._specs:
                self._ranks.append(RankProcess(spec))
                if self.stopping:
                    self._ranks[-1].signal(signal.SIGTERM)
            return self._watch()

    def _watch(self) -> Fault | None:
        before = status_due = time.monotonic()
        while self._parent in (None, os.getppid()):
            time.sleep(TICK_S)
            now = time.monotonic()
            seconds, before = min(now - before, 1), now  # Time that the whole job spent suspended does not count.
            if with_status := now >= status_due:
                status_due = now + STATUS_EVERY_S
            self._pass_events_on(with_status)
            if self._uplink:
                over, fault = self._follow_rank_0(self._uplink, seconds)
            else:
                over, fault = self._judge(seconds, with_status)
            if over:
                return fault
            if self._interrupted:
                return INTERRUPTED
        return Fault("torchrun is gone." if self._place.local_rank == 0 else "")

    def _pass_events_on(self, with_status: bool) -> None:
        pass_on = self._uplink.send if self._uplink else self._watchdog.hear
        if self._interrupted:
            pass_on(INTERRUPTED.event(self._place.rank))
        events = [event for rank in self._ranks for event in rank.events(with_status)]
        for event in events + (self._coordinator.events() if self._coordinator else []):
            self.stopping |= event.get("stop_requested", False)  # A signal may have reached a rank alone.
            pass_on(event)

    def _judge(self, seconds: float, with_status: bool) -> tuple[bool, Fault | None]:
        """Returns whether the job is over and why, as this supervisor's watchdog finds."""
        self._watchdog.advance(seconds)
        if self._watchdog.wants_stacks:
            self._ask_for_stacks(time.strftime("stall-%Y%m%d-%H%M%S"))
        elif self._coordinator and with_status:
            self._coordinator.tell_all({"kind": "alive"})
        return self._watchdog.over, self._watchdog.fault

    def _follow_rank_0(self, uplink: Wire, seconds: float) -> tuple[bool, Fault | None]:
        """Returns whether the job is over and why, as rank 0's supervisor says, or as its silence shows."""
        self._uplink_silence_s += seconds
        for message in uplink.receive():
            self._uplink_silence_s = 0
            if message["kind"] == "stacks":
                self._ask_for_stacks(message["folder"])
            elif message["kind"] == "verdict":
                return True, Fault("", message["exit_code"]) if message["exit_code"] else None
        if self._interrupted:  # Rank 0 shows the message.
            return True, Fault("", INTERRUPTED.exit_code)
        if uplink.closed:
            return True, Fault(RANK_0_IS_GONE)
        if self._uplink_silence_s > self._most_silence_s:
            return True, Fault(f"rank 0 stalled: its node was silent for {self._most_silence_s:g} s (run.timeout_s).")
        return False, None

    def _ask_for_stacks(self, folder: str) -> None:
        """Asks once for stacks and flight records. The records go to `folder`, inside the run's folder."""
        if not self._asked_for_stacks:
            self._asked_for_stacks = True
            if self._coordinator:
                self._coordinator.tell_all({"kind": "stacks", "folder": folder})
            for rank in self._ranks:
                rank.ask_for_stack(os.path.join(self._specs[0].config.run.dir, folder))

    def _end_ranks(self) -> None:
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            rank.close()

    def _request_stop(self, number: int, _: object) -> None:
        self.stopping = True
        for rank in self._ranks:
            rank.signal(number)
        if number == signal.SIGINT and self._ctrl_c.is_second():
            self._interrupted = True

    def _suspend(self, *_: object) -> None:
        """Passes on Ctrl-Z, which reaches only this process."""
        for rank in self._ranks:
            rank.signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for rank in self._ranks:
            rank.signal(signal.SIGCONT)
