import os
import socket
import subprocess
import sys

import psutil
import pytest

from benchmarks import link as links
from benchmarks.link import Link, Unavailable

SIZE = 1_000_000
RECEIVE = """
import socket, time
server = socket.create_server(("10.0.0.1", 5000))
print(flush=True)
connection, start = server.accept()[0], time.monotonic()
print(len(connection.makefile("rb").read()), time.monotonic() - start)
"""
SEND = f"""
import socket
connection = socket.create_connection(("10.0.0.1", 5000))
connection.sendall(bytes({SIZE}))
"""


def test_the_link_is_slow_counts_its_bytes_and_leaves_nothing():
    interfaces, children = socket.if_nameindex(), set(psutil.Process().children())
    try:
        link = Link()
    except Unavailable as error:
        pytest.skip(str(error))
    with link:
        near, far = link.wrappers
        link.throttle(16)
        with subprocess.Popen([*near, sys.executable, "-c", RECEIVE], stdout=subprocess.PIPE) as receiver:
            try:
                receiver.stdout.readline()
                subprocess.run([*far, sys.executable, "-c", SEND], check=True)
                received, seconds = map(float, receiver.stdout.read().split())
            finally:
                receiver.kill()
        assert received == SIZE and SIZE < link.sent_bytes() < 1.1 * SIZE
        assert seconds > 0.5 * SIZE * 8 / 16e6  # The first bucket is free, and the receiver may wake late.
        assert socket.if_nameindex() == interfaces
    assert set(psutil.Process().children()) <= children


def test_a_missing_program_is_named(monkeypatch):
    monkeypatch.setitem(links.PROGRAMS, "no-such-tc", "iproute2")
    with pytest.raises(Unavailable, match=r"`no-such-tc` \(from iproute2\)"):
        Link()


def test_forbidden_namespaces_are_named(tmp_path, monkeypatch):
    for name in links.PROGRAMS:
        (tmp_path / name).write_text("#!/bin/sh\necho Operation not permitted >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(Unavailable, match=r"network namespaces.*Operation not permitted"):
        Link()
