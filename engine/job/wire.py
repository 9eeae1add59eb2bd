"""Sends lines of JSON over a socket, between a rank and its supervisor, and between supervisors."""

import json
import select
import socket
import threading
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
LOOPBACK = "127.0.0.1"
MAX_LINE_BYTES = 2**22
MOST_READS = 256  # One call reads no more often, so that a peer that never pauses cannot hold the reader.


class Wire:
    """A peer that is gone, or that sends anything but JSON objects, closes the wire. Nothing here raises."""

    def __init__(self, connection: socket.socket) -> None:
        self.closed = False
        self._connection, self._unread, self._sending = connection, b"", threading.Lock()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def send(self, message: Message) -> None:
        with self._sending, suppress(OSError):  # `receive` notices a lost peer, after reading its last messages.
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, wait: bool = False, timeout_s: float | None = None) -> list[Message]:
        """Returns what has arrived. With `wait`, it waits for a message, for the wire to close, or for `timeout_s`."""
        messages: list[Message] = []
        patience_ms = None if timeout_s is None else 1000 * timeout_s
        for _ in range(MOST_READS):
            if self.closed or not self._readable.poll(patience_ms if wait and not messages else 0):
                break
            try:
                data = self._connection.recv(2**16)
                *lines, self._unread = (self._unread + data).split(b"\n")
                messages += [dict(json.loads(line)) for line in lines]
                if not data or len(self._unread) > MAX_LINE_BYTES:
                    self.close()
            except (OSError, ValueError, TypeError, RecursionError):
                self.close()
        return messages

    def close(self) -> None:
        self.closed = True
        self._connection.close()


def listen(address: str, port: int) -> socket.socket:
    """Listens on loopback alone if that is the job's address. Other nodes may come through any interface."""
    if is_loopback(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")
