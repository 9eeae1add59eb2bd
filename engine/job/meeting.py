"""Connects the supervisors of a torchrun or srun job to rank 0's, before any rank starts.

Nobody can work out where rank 0 is: Slurm may put it on any node of the step's list.
"""

import os
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ...parallel_state.errors import Failure, Refusal
from ..config.run import RunConfig
from .coordinator import RANK_0_IS_GONE, Coordinator, call_coordinator, signature
from .invitation import Invitation, invitations, posted
from .placement import Placement, job_name, master_address, master_port, own_address
from .report import say
from .stalls import name_ranks
from .watchdog import LEAST_SILENCE_S
from .wire import LOOPBACK, Wire, is_loopback, listen

SECRET_VARIABLE, LEAST_SECRET_CHARACTERS = "ITHACA_SECRET", 16
TICK_S, MOST_TICK_S = 0.05, 2
NOTE_AFTER_S = 60
AFTER_A_SIGNAL_S = 10  # A job that is still starting gets this long to meet, so that it can stop in good order.


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    prefix: str  # It starts the store's keys, so that no other job's are taken for this one's.


class Meeting:
    """Connects one supervisor. Its sockets stay open until `held` is closed. The caller blocks the stop signals."""

    def __init__(
        self, run: RunConfig, eval_dir: str | None, place: Placement, held: ExitStack, answer: str = ""
    ) -> None:
        self.answer = answer  # Once they have met, every supervisor has rank 0's.
        self.coordinator: Coordinator | None = None
        self.uplink: Wire | None = None
        self.store_fd: int | None = None  # Rank 0's store takes over this listening socket.
        self._place, self._held, self._job = place, held, job_name(place, os.environ)
        self._master, self._master_port = master_address(place, os.environ), master_port(place, os.environ)
        self._limit_s = max(run.timeout_s, run.long_timeout_s)
        # An evaluation may read a run that it cannot write to, and a run that saves nothing need not share its folder.
        folders = filter(None, (run.dir, eval_dir, "."))
        self._folders = list(dict.fromkeys(Path(each).expanduser().absolute() for each in folders))
        self._agreed = self._agreed_invitation()

    def host(self) -> StoreAddress:
        """Runs on rank 0. It waits for all even if it has an error, or those that come later would wait in vain."""
        address = own_address(self._place)
        bound, secret = address or self._master or "", self._agreed.secret if self._agreed else secrets.token_hex(32)
        # Torchrun's own store holds MASTER_PORT, and listens on every interface even for a job on one node.
        agent_has_port = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        try:
            store = self._listen(bound, 0 if agent_has_port else self._master_port)
        except Failure as failure:
            store = failure
        listener = self._listen(bound, self._agreed.port if self._agreed else 0)
        self.coordinator = coordinator = Coordinator(listener, secret)
        self._held.callback(coordinator.close)
        with ExitStack() as waiting:
            if self._place.world_size > 1 and not self._agreed:
                self._post(Invitation(address=address, port=listener.getsockname()[1], secret=secret), waiting)
            self._wait_for_all(coordinator)
        coordinator.stop_admitting()
        if isinstance(store, Failure):
            raise store
        # On rank 0's own node its name may stand for loopback, so another node's view of it comes first.
        host = min((greeting["address"] for greeting in coordinator.greetings), key=is_loopback, default=LOOPBACK)
        self.store_fd, port = store.fileno(), store.getsockname()[1]
        coordinator.tell_all({"kind": "start", "host": host, "port": port, "answer": self.answer})
        return StoreAddress(host, port, signature(secret, "store"))

    def attend(self) -> StoreAddress:
        """Runs on the other ranks. If rank 0 calls the job off, it raises a Failure without a message."""
        self.uplink, secret = self._find_coordinator()
        self._held.callback(self.uplink.close)
        for _ in self._ticks(self._limit_s + LEAST_SILENCE_S):
            said = {message["kind"]: message for message in self.uplink.receive()}
            if "verdict" in said:
                raise (Refusal if said["verdict"]["exit_code"] == Refusal.exit_code else Failure)("")
            if "start" in said:
                self.answer = said["start"]["answer"]
                return StoreAddress(said["start"]["host"], said["start"]["port"], signature(secret, "store"))
            if self.uplink.closed:
                break
        raise Failure(RANK_0_IS_GONE)

    def _agreed_invitation(self) -> Invitation | None:
        """Builds the invitation from the environment, for nodes that share no folder."""
        if (secret := os.environ.get(SECRET_VARIABLE)) is None:
            return None
        if len(secret) < LEAST_SECRET_CHARACTERS or not self._master or not 0 < self._master_port < 2**16 - 1:
            raise Refusal(
                f"{SECRET_VARIABLE} needs at least {LEAST_SECRET_CHARACTERS} characters, rank 0's host in MASTER_ADDR, "
                "and a MASTER_PORT below 65535. Set those, or unset it and choose a run.dir that all nodes share."
            )
        address = LOOPBACK if self._place.on_one_node else None
        return Invitation(address=address, port=self._master_port + 1, secret=f"{self._job} {secret}")

    def _listen(self, address: str, port: int) -> socket.socket:
        try:
            return self._held.enter_context(listen(address, port))
        except OSError as error:
            way_out = "Set MASTER_PORT to a free port." if port else "Check the node's network."
            raise Failure(f"rank 0 cannot listen on {address}:{port}: {error.strerror}. {way_out}") from None

    def _post(self, invitation: Invitation, until: ExitStack) -> None:
        try:
            until.enter_context(posted(invitation, self._job, self._folders))
        except OSError as error:
            raise Refusal(
                f"run.dir={self._folders[0]} cannot be used: {error.strerror}. Rank 0 tells the others there where it "
                "is, so choose a folder that can be written, and that all nodes share."
            ) from None

    def _wait_for_all(self, coordinator: Coordinator) -> None:
        absent, waited_s = set(range(1, self._place.world_size)), 0.0
        for waited_s in self._ticks(self._limit_s):  # noqa: B007
            coordinator.admit()
            for event in coordinator.events():  # Before the start, the only event is a supervisor's death.
                raise Failure(event["fault"]["message"])
            if not (absent := absent - {greeting["rank"] for greeting in coordinator.greetings}):
                return
        raise Failure(
            f"{name_ranks(sorted(absent))} did not reach rank 0 in {waited_s:.0f} s (run.long_timeout_s). Check that "
            f"all ranks started, that all nodes share {self._folders[0]}, and that they can connect on any port."
        )

    def _find_coordinator(self) -> tuple[Wire, str]:
        problem = (
            f"It has left no address in {self._folders[0]}. Check that it started, and choose a run.dir that all nodes "
            f"share, or set {SECRET_VARIABLE}."
        )
        noted, waited_s = self._place.local_rank > 0, 0.0
        for waited_s in self._ticks(self._limit_s, slow_down=True):
            for invitation in [self._agreed] if self._agreed else invitations(self._job, self._folders):
                # MASTER_ADDR may choose a network, but scripts and enroot often set it to the list's first node.
                addresses = [LOOPBACK] if invitation.address == LOOPBACK else [self._master, invitation.address]
                for address in filter(None, addresses):
                    try:
                        wire = call_coordinator(address, invitation.port, invitation.secret, self._place.rank)
                        return wire, invitation.secret
                    except OSError as error:
                        problem = (
                            f"It does not answer at {address}:{invitation.port}: {error.strerror or error}. "
                            "Check that it started, and that the nodes can connect to each other on any port."
                        )
            if not noted and (noted := waited_s > NOTE_AFTER_S):
                say(f"Rank {self._place.rank} is still waiting for rank 0. {problem}")
        raise Failure(
            f"rank {self._place.rank} did not find rank 0 in {waited_s:.0f} s (run.long_timeout_s). {problem}"
        )

    @staticmethod
    def _ticks(limit_s: float, slow_down: bool = False) -> Iterator[float]:
        """Yields the seconds waited, until the limit or soon after a stop signal. Slowing down spares the disk."""
        start = time.monotonic()
        while (waited_s := time.monotonic() - start) <= limit_s:
            yield waited_s
            if signal.sigpending() & {signal.SIGINT, signal.SIGTERM}:
                limit_s = min(limit_s, waited_s + AFTER_A_SIGNAL_S)
            time.sleep(min(TICK_S + slow_down * waited_s / 10, MOST_TICK_S))
        yield waited_s
