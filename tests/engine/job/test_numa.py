"""Binding on constructed sysfs trees."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from ithaca.engine.doctor import machine
from ithaca.engine.job import numa
from ithaca.engine.job.job import Job
from tests.ranks import run_ranks

EIGHT_GPUS = [0, 0, 0, 0, 1, 1, 1, 1]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def cpus(*spans):
    return frozenset(cpu for first, last in spans for cpu in range(first, last + 1))


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """16 cores each. CPUs n and n + 32 are one core."""
    monkeypatch.setattr(numa, "SYS", tmp_path)
    nodes = {"online": "0-1", "node0/cpulist": "0-15,32-47", "node1/cpulist": "16-31,48-63"}
    write(tmp_path / numa.NODES, nodes | {"node0/distance": "10 21", "node1/distance": "21 10"})
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}" for n in range(64)}
    write(tmp_path / numa.CPUS, siblings)


@pytest.mark.usefixtures("two_sockets")
def test_ranks_divide_whole_cores_beside_their_gpus():
    assert numa.share_cpus(cpus((0, 63)), EIGHT_GPUS) == [cpus((n, n + 3), (n + 32, n + 35)) for n in range(0, 32, 4)]
    assert numa.share_cpus(cpus((0, 63)), [1, 0, 1]) == [
        cpus((16, 23), (48, 55)),
        cpus((0, 15), (32, 47)),
        cpus((24, 31), (56, 63)),
    ]


@pytest.mark.usefixtures("two_sockets")
def test_a_rank_stays_within_what_it_was_given_and_never_starves():
    assert numa.share_cpus(cpus((0, 7)), [0, 1]) == [cpus((0, 3)), cpus((4, 7))]
    lopsided = cpus((0, 16))  # one CPU of the second socket
    assert numa.share_cpus(lopsided, EIGHT_GPUS) == [cpus((n, n + 3)) for n in range(0, 16, 4)] + [lopsided] * 4
    few = cpus((0, 3), (16, 19))  # a rank's threads would queue on a single CPU
    assert numa.share_cpus(few, EIGHT_GPUS) == [cpus((0, 3))] * 4 + [cpus((16, 19))] * 4
    assert numa.share_cpus(few, [None, None]) == [few, few]


def test_without_a_cpu_on_its_own_node_a_rank_takes_the_nearest(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "SYS", tmp_path)
    nodes = {f"node{node}/cpulist": f"{8 * i}-{8 * i + 7}" for i, node in enumerate([0, 1, 4, 5])}
    write(tmp_path / numa.NODES, nodes | {"online": "0-1,4-5", "node5/distance": "32 32 12 10"})
    assert numa.share_cpus(cpus((0, 7), (16, 23)), [5, 0]) == [cpus((16, 23)), cpus((0, 7))]


def bind_and_look(root, allowed):
    """Rank r has the GPU on bus r. A thread that is older than the binding must follow too."""
    job, patch = Job("cuda:0"), pytest.MonkeyPatch()
    gpu = SimpleNamespace(name="H100", total_memory=1, pci_domain_id=0, pci_bus_id=job.rank, pci_device_id=0)
    patch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    patch.setattr(numa, "SYS", root)
    patch.setattr(machine, "_versions", lambda _: {})
    os.sched_setaffinity(0, allowed)
    older = threading.Thread(target=threading.Event().wait, daemon=True)
    older.start()
    torch.set_num_threads(2)
    numa.bind_near_gpu(job, keep_threads=job.rank == 1)
    seen = machine.describe_machine(job.device)
    return seen.cores, os.sched_getaffinity(older.native_id), seen.near_cores, seen.threads


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_real_ranks_bind_all_their_threads_and_the_doctor_sees_it(tmp_path):
    a, b = sorted(os.sched_getaffinity(0))[:2]
    write(tmp_path / numa.NODES, {"node0/cpulist": a, "node1/cpulist": b})
    write(tmp_path / "bus/pci/devices", {f"0000:0{bus}:00.0/numa_node": node for bus, node in enumerate([1, 0, -1])})
    assert run_ranks(3, bind_and_look, tmp_path, {a, b}) == [
        ({b}, {b}, {b}, 1),
        ({a}, {a}, {a}, 2),
        ({a, b}, {a, b}, set(), 2),
    ]
