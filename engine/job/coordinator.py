"""Under torchrun or srun each rank has its own supervisor. All report to rank 0's, which gives the verdict.

Both ends of a connection first prove that they know the job's secret, which itself is never sent.
"""

import hmac
import secrets
import socket
import time
from contextlib import suppress

from .watchdog import Blame, Fault
from .wire import Message, Wire

SEND_TIMEOUT_S = 5
CONNECT_TIMEOUT_S = 5
HANDSHAKE_TIMEOUT_S = 30
RANK_0_IS_GONE = "rank 0 is gone: it was killed, or its node failed."


class Coordinator:
    """Holds the connections from rank 0's supervisor to all other supervisors."""

    def __init__(self, listener: socket.socket, secret: str) -> None:
        listener.setblocking(False)
        self._listener, self._secret = listener, secret
        self._strangers: dict[Wire, tuple[str, float]] = {}  # Each caller has a challenge and a deadline.
        self._members: dict[Wire, Message] = {}  # Each admitted supervisor has sent a greeting.

    @property
    def greetings(self) -> list[Message]:
        """Each greeting has a supervisor's rank and host, and the address at which it reached the coordinator."""
        return list(self._members.values())

    def admit(self) -> None:
        """Takes each caller's handshake as far as it can go without waiting."""
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.settimeout(SEND_TIMEOUT_S)
                self._strangers[Wire(connection)] = secrets.token_hex(16), time.monotonic() + HANDSHAKE_TIMEOUT_S
        for wire, (challenge, deadline) in list(self._strangers.items()):
            for message in wire.receive()[:2]:  # A handshake has only two messages.
                if "challenge" in message:
                    answer = signature(self._secret, "coordinator", message["challenge"])
                    wire.send({"signature": answer, "challenge": challenge})
                elif _is_signed(message, self._secret, "rank", challenge):
                    self._members[wire] = message
                else:
                    wire.close()
            if wire not in self._members and time.monotonic() > deadline:
                wire.close()
            if wire.closed or wire in self._members:
                del self._strangers[wire]

    def stop_admitting(self) -> None:
        self._listener.close()
        while self._strangers:
            self._strangers.popitem()[0].close()

    def events(self) -> list[Message]:
        events = []
        for wire, greeting in list(self._members.items()):
            events += wire.receive()
            if wire.closed:
                del self._members[wire]
                lost = f"rank {greeting['rank']} on {greeting['host']} is gone: it was killed, or its node failed."
                events.append(Fault(lost, blame=Blame.DEATH).event(greeting["rank"]))
        return events

    def tell_all(self, message: Message) -> None:
        for wire in self._members:
            wire.send(message)

    def close(self) -> None:
        self.stop_admitting()
        for wire in self._members:
            wire.receive()  # Closing with unread data resets the connection, and may lose the verdict.
            wire.close()


def call_coordinator(address: str, port: int, secret: str, rank: int) -> Wire:
    """Connects another rank's supervisor. Raises an OSError unless this job's coordinator answers."""
    connection = socket.create_connection((address, port), CONNECT_TIMEOUT_S)
    connection.settimeout(SEND_TIMEOUT_S)
    greeting = {"rank": rank, "host": socket.gethostname(), "address": connection.getpeername()[0]}
    wire, challenge = Wire(connection), secrets.token_hex(16)
    wire.send({"challenge": challenge})
    answer, *_ = wire.receive(wait=True, timeout_s=HANDSHAKE_TIMEOUT_S) or [{}]
    if not _is_signed(answer, secret, "coordinator", challenge):
        wire.close()
        raise ConnectionError("what listens there does not know the job's secret")
    wire.send(greeting | {"signature": signature(secret, "rank", answer.get("challenge"))})
    return wire


def signature(secret: str, role: str, challenge: object = "") -> str:
    """Signs a challenge. The role is signed too, so that one end's answer cannot be replayed as the other's."""
    return hmac.new(ascii(secret).encode(), f"{role} {challenge!a}".encode(), "sha256").hexdigest()


def _is_signed(message: Message, secret: str, role: str, challenge: str) -> bool:
    return hmac.compare_digest(ascii(message.get("signature")), ascii(signature(secret, role, challenge)))
