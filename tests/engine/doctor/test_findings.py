import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.doctor import machine, report
from ithaca.engine.doctor.facts import Verdict
from ithaca.engine.doctor.findings import errors, warnings
from ithaca.engine.doctor.links import link_rounds
from ithaca.engine.doctor.machine import rdma_ports
from ithaca.engine.doctor.nccl_log import logging_variables, own_transports, read_transports
from tests.engine.doctor.jobs import change, healthy


def log(*messages):
    return [f"n0:152:386 [0] NCCL INFO {message}\n" for message in messages]


NO_ADAPTER = log("NET/IB : No device found.", "NET/Socket : Using [0]eth0:10.0.0.1<0>", "Using network Socket")
NVLINK = log("Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read")
SOCKET = log("Channel 00/0 : 0[0] -> 8[0] [send] via NET/Socket/0")
INFINIBAND = log("Using network IB", "Channel 03/1 : 0[0] -> 9[1] [send] via NET/IB/1(1)/GDRDMA(PCI)/Shared")
LIBFABRIC = log("Channel 00/0 : 8[0] -> 0[0] [receive] via NET/AWS Libfabric/0")


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 1), (1, 2), (1, 8), (2, 1), (2, 8), (5, 4)])
def test_a_healthy_job_has_no_findings(nodes, gpus):
    assert warnings(healthy(nodes, gpus)) == errors(healthy(nodes, gpus)) == []


@pytest.mark.parametrize(("nodes", "gpus", "rank", "node"), [(1, 2, 1, "n0"), (4, 8, 19, "n2")])
def test_a_slow_rank_is_named_once(nodes, gpus, rank, node):
    facts = healthy(nodes, gpus)
    facts[rank].rates.update({"bf16 matmuls": 500, "attention": 410})
    [found] = warnings(facts)
    assert found.startswith(f"rank {rank} on {node} is slow: bf16 matmuls at 500 TFLOP/s against ")
    assert "attention at 410" in found and "memory" not in found


def test_a_rank_that_is_bound_away_from_its_gpu_is_named():
    facts = healthy(1, 8)
    for rank in range(8):  # all on the first socket, as Slurm's block distribution has them
        near = range(64) if rank < 4 else range(64, 128)
        change(facts, rank, "machine", cores=frozenset(range(8 * rank, 8 * rank + 8)), near_cores=frozenset(near))
    [found] = warnings(facts)
    assert found.startswith("ranks 4-7 may run away from the GPU's NUMA node")
    assert "rank 4 on n0 has cores 32-39, and its GPU is beside 64-127." in found


def test_ranks_that_share_a_gpu_are_told_so_and_may_use_tcp():
    facts = healthy(2, 2)
    for rank, place in enumerate("aaab"):
        change(facts, rank, "machine", place=place)
    facts[0] = replace(facts[0], transports=read_transports(SOCKET))
    [found] = warnings(facts)
    assert found.startswith("ranks 0-1 have no GPU to themselves")


def test_a_slow_link_is_told_from_a_rank_whose_links_are_slow():
    facts = healthy(3, 4)
    facts[1].links[2] = 40  # one end is enough; and that would be fine between nodes
    facts[7].links.update({3: 11, 11: 12})
    assert warnings(facts) == [
        "the link between rank 1 on n0 and rank 2 on n0 is slow: 40 GB/s against 360 elsewhere.",
        "both links of rank 7 on n1 to other nodes are slow: 12 GB/s against 45 elsewhere.",
    ]


def test_a_slow_group_other_versions_and_shared_cores():
    facts = healthy(2, 4)
    facts[5].collectives[0] = facts[5].collectives[0]._replace(gb_per_s=20)
    for rank in range(4, 8):
        change(facts, rank, "machine", versions={"torch": "2.13.0", "apex": "0.1"}, cores=frozenset([3]))
    versions, cores, group = warnings(facts)
    assert versions == "apex differs: none on ranks 0-3; 0.1 on ranks 4-7."
    assert cores.startswith("the ranks on n1 have 32 threads for 1 core,")
    assert group.startswith("the tp group of ranks 4-7 on n1 is slow: all-gather at 20 GB/s")


@pytest.mark.parametrize(
    ("lines", "used", "tcp"),
    [
        (NO_ADAPTER + NVLINK, {"P2P"}, False),  # one node needs no network
        (NO_ADAPTER + NVLINK + SOCKET, {"P2P", "NET/Socket"}, True),
        (INFINIBAND + log("Channel 01 : 0[0] -> 1[1] via SHM/direct/direct"), {"SHM", "NET/IB/GDRDMA"}, False),
        (log("NET/OFI Selected Provider is efa (found 32 nics)") + LIBFABRIC, {"NET/AWS Libfabric"}, False),
        (log("NET/OFI Selected Provider is tcp (found 2 nics)") + LIBFABRIC, {"NET/AWS Libfabric"}, True),
        (log("Channel 00/02 : 0 1 2 3"), set(), False),
    ],
)
def test_transports_in_nccls_log(lines, used, tcp):
    assert read_transports(lines)[:2] == (used, tcp)


def test_tcp_is_reported_with_nccls_reason_and_so_is_a_missing_log(tmp_path, monkeypatch):
    folder = tmp_path / "100%p"
    folder.mkdir()
    for name, value in logging_variables({}, str(folder)).items():
        monkeypatch.setenv(name, value)
    assert own_transports() is None
    disabled = log("NCCL_IB_DISABLE set by environment to 1.")
    (folder / f"nccl-{os.getpid()}.log").write_text("".join(disabled + NO_ADAPTER + SOCKET))
    facts = healthy(2, 2)
    facts[1:] = [replace(facts[1], transports=None), *(replace(own, transports=own_transports()) for own in facts[2:])]
    unread, tcp = warnings(facts)
    assert "no connection of rank 1," in unread
    assert tcp.startswith("NCCL falls back to TCP on ranks 2-3,")
    assert "NCCL_IB_DISABLE set by environment to 1; NET/IB : No device found." in tcp
    assert "NET/Socket     ranks 2-3" in report.rates_text(facts)
    assert logging_variables({"NCCL_DEBUG_FILE": "mine.%h.%p"}, "x")["NCCL_DEBUG_FILE"] == "mine.%h.%p"


def test_a_kernel_that_is_wrong_on_one_rank_is_an_error():
    facts = healthy(1, 4)
    facts[2].verdicts[0] = Verdict("attention", "flash3", "It is off by 9%.", wrong=True)
    assert errors(facts) == ["rank 2: kernels.attention=flash3: It is off by 9%."]
    text = report.kernels_text([own.verdicts for own in facts], "bf16")
    assert "reference (ranks 0-1, 3)" in text and "9%. (rank 2)" in text


@settings(max_examples=40)
@given(st.lists(st.integers(1, 8), min_size=1, max_size=6))
def test_links_are_measured_once_and_a_rank_has_one_at_a_time(sizes):
    nodes = [list(range(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes))]
    rounds = link_rounds(nodes)
    assert all(len({rank for link in links for rank in link}) == 2 * len(links) for links in rounds)
    links = [frozenset(link) for links in rounds for link in links]
    assert len(set(links)) == len(links) and len(rounds) <= 6
    reached = {0}
    for _ in range(sum(sizes)):
        reached = reached.union(*(link for link in links if link & reached))
    assert reached == set(range(sum(sizes)))


def test_rdma_ports(tmp_path):
    port = tmp_path / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    for name, text in {"link_layer": "InfiniBand\n", "rate": "400 Gb/sec (4X NDR)\n", "state": "1: DOWN\n"}.items():
        (port / name).write_text(text)
    assert rdma_ports(tmp_path) == ("mlx5_0:1 InfiniBand 400 Gb/sec DOWN",)
    assert rdma_ports(tmp_path / "absent") == ()


def test_a_cudnn_that_torch_rejects_is_reported(monkeypatch):
    def mismatch():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(torch.backends.cudnn, "version", mismatch)
    monkeypatch.setattr(machine.nccl, "version", lambda: (2, 28, 9))
    assert machine._versions(torch.device("cuda"))["cuDNN"] == "none that torch can use"
