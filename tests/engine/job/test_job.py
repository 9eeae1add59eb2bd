import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from ithaca.engine.job.coordinator import Coordinator, call_coordinator
from ithaca.engine.job.heartbeat import Heartbeat
from ithaca.engine.job.job import Job
from ithaca.engine.job.wire import Wire, listen
from tests.local_cluster import until
from tests.ranks import run_ranks


def agree_on_a_stop():
    job = Job()
    with job.long_phase("start-up"):
        job.beat()
    if job.rank == 1:
        job.request_stop()
    asked = torch.tensor([int(job.stop_requested)])
    dist.all_reduce(asked, group=job.host_group)
    return job.rank, job.world_size, job.local_world_size, job.stop_requested, asked.item()


def test_a_job_works_without_a_launcher():
    assert run_ranks(2, agree_on_a_stop) == [(0, 2, 2, False, 1), (1, 2, 2, True, 1)]


def test_phases_nest_and_beats_inside_them_keep_the_phase():
    near, far = map(Wire, socket.socketpair())
    heartbeat = Heartbeat(near)
    with heartbeat.long_phase("start-up"), heartbeat.long_phase("compiling"):
        heartbeat.beat()
    heard = [(message["phase"], message["beats"]) for message in far.receive()]
    assert heard == [("start-up", 0), ("compiling", 0), ("compiling", 1), ("start-up", 1), ("", 1)]


def test_a_job_on_one_machine_listens_on_loopback_only():
    for address in ("127.0.0.1", "127.0.0.2", "localhost"):
        with listen(address, 0) as listener:
            assert listener.getsockname()[0].startswith("127.")


def test_the_hub_hears_only_those_who_know_the_secret():
    coordinator = Coordinator(listener := listen("127.0.0.1", 0), "secret")
    address = listener.getsockname()
    browser, guesser, echo = (Wire(socket.create_connection(address)) for _ in range(3))
    browser._connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
    guesser.send({"rank": 1, "signature": "é"})
    echo.send({"challenge": ""})

    def answer():
        return until(lambda: coordinator.admit() or echo.receive())[0]

    echo.send({"challenge": answer()["challenge"]})
    echo.send({"rank": 1, "signature": answer()["signature"]})  # the coordinator's own answer to its challenge
    with ThreadPoolExecutor() as pool:
        other_job, member = (pool.submit(call_coordinator, *address, secret, 2) for secret in ("another", "secret"))
        until(lambda: coordinator.admit() or (other_job.done() and coordinator.greetings))
    with pytest.raises(ConnectionError, match="does not know the job's secret"):
        other_job.result()
    until(lambda: coordinator.admit() or all(not wire.receive() and wire.closed for wire in (browser, guesser, echo)))
    member.result().send({"kind": "status", "rank": 2})
    assert until(coordinator.events) == [{"kind": "status", "rank": 2}]
    assert [greeting["rank"] for greeting in coordinator.greetings] == [2]
    coordinator.close()
