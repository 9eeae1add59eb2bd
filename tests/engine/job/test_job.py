import select
import socket

import torch
import torch.distributed as dist

from ithaca.engine.job.hub import Hub, call_hub
from ithaca.engine.job.job import Job
from ithaca.engine.job.pulse import Pulse
from ithaca.engine.job.wire import Wire, listen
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
    pulse = Pulse(near)
    with pulse.long_phase("start-up"), pulse.long_phase("compiling"):
        pulse.beat()
    heard = [(message["phase"], message["beats"]) for message in far.receive()]
    assert heard == [("start-up", 0), ("compiling", 0), ("compiling", 1), ("start-up", 1), ("", 1)]


def test_a_job_on_one_machine_listens_on_loopback_only():
    for master, one_node in [("127.0.0.1", False), ("localhost", False), ("localhost", True)]:
        with listen(master, 0, one_node) as listener:
            assert listener.getsockname()[0] in ("127.0.0.1", "::1")


def test_the_hub_hears_only_the_invited():
    hub = Hub("127.0.0.1", one_node=True)
    other_job = call_hub("127.0.0.1", hub.invitation | {"rank": 1, "token": "of another job"})
    other_job.send({"kind": "ended", "rank": 1})
    member = call_hub("127.0.0.1", hub.invitation | {"rank": 2})
    member.send({"kind": "status", "rank": 2})
    with socket.create_connection(("127.0.0.1", hub.invitation["port"])) as browser:
        browser.sendall(b"GET / HTTP/1.0\r\n\r\n")
        events = []
        while not (events and other_job.closed and select.select([browser], [], [], 0.01)[0]):
            events += hub.events()
            assert other_job.receive() == []
    assert events == [{"kind": "status", "rank": 2}]
    assert member.receive(wait=True) == [{"kind": "welcome"}]
    hub.close()
