"""Under torchrun or srun each rank has its own supervisor. All report to rank 0's, which gives the verdict."""

import secrets
import socket
from contextlib import suppress
from dataclasses import asdict

from ...parallel_state.errors import Failure
from .referee import Blame, Fault
from .wire import Message, Wire, listen

SEND_TIMEOUT_S = 5
CONNECT_TIMEOUT_S = 60


class Hub:
    """Rank 0's end. Only those who read the invitation, which travels through the job's store, are heard."""

    def __init__(self, master: str, one_node: bool) -> None:
        try:
            self._listener = listen(master, 0, one_node)
        except OSError as error:
            raise Failure(f"rank 0 cannot listen on {master}: {error}. Set MASTER_ADDR to its host.") from None
        self._listener.setblocking(False)
        self.invitation = {"port": self._listener.getsockname()[1], "token": secrets.token_hex(16)}
        self._members: dict[Wire, Message | None] = {}  # each one's greeting

    def events(self) -> list[Message]:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.settimeout(SEND_TIMEOUT_S)
                self._members[Wire(connection)] = None
        events = []
        for wire, greeting in list(self._members.items()):
            for message in wire.receive():
                if greeting:
                    events.append(message)
                elif message.get("token") == self.invitation["token"]:
                    greeting = self._members[wire] = message
                    wire.send({"kind": "welcome"})
                else:
                    wire.close()
                    break
            if wire.closed:
                del self._members[wire]
            if wire.closed and greeting:
                lost = f"rank {greeting['rank']} on {greeting['host']} is gone: it was killed, or its node failed."
                events.append({"kind": "ended", "rank": greeting["rank"], "fault": asdict(Fault(lost, 1, Blame.DEATH))})
        return events

    def tell_all(self, message: Message) -> None:
        for wire, greeting in self._members.items():
            if greeting:
                wire.send(message)

    def close(self) -> None:
        self._listener.close()
        for wire in self._members:
            wire.receive()  # closing with unread data resets the connection, and may lose the verdict
            wire.close()


def call_hub(master: str, invitation: Message) -> Wire:
    """The other end."""
    try:
        connection = socket.create_connection((master, invitation["port"]), CONNECT_TIMEOUT_S)
    except OSError as error:
        raise Failure(
            f"rank {invitation['rank']} cannot reach rank 0 at {master}:{invitation['port']}: {error}. "
            "The nodes must be able to connect to each other on any port."
        ) from None
    connection.settimeout(SEND_TIMEOUT_S)
    wire = Wire(connection)
    wire.send({"token": invitation["token"], "rank": invitation["rank"], "host": socket.gethostname()})
    return wire
