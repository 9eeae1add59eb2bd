"""The whole examination on real ranks. A clock that always says one second turns each rate into an amount."""

import contextlib
import io
import os

import pytest
import torch

from ithaca.engine.config.execution import KernelsConfig
from ithaca.engine.config.load import load_config
from ithaca.engine.doctor import links, rates
from ithaca.engine.doctor.examine import examine
from ithaca.engine.doctor.kernels import judge_kernels
from ithaca.engine.job.job import Job
from ithaca.engine.plan.hardware import load_hardware
from ithaca.models.attention.kernels import CpuFlash, Needs
from ithaca.parallel_state.layout import Layout
from ithaca.parallel_state.manager import ProcessGroupManager
from tests.ranks import run_ranks


def examined(output):
    job = Job()

    def seconds(work, device, calls=None):
        work()
        return 3 if job.rank == 2 and calls is None else 1

    rates.fastest_seconds = links.fastest_seconds = seconds
    os.environ["SLURMD_NODENAME"] = f"n{job.rank // 2}"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        facts = examine(load_config("tiny", ["train.dtype=fp32", "parallel.tp=2", "parallel.sp=2"]), job, output)
    for layout in Layout(pp=2, replicas=2), Layout(ring=4):
        facts[job.rank].collectives.extend(links.measure_axes(ProcessGroupManager(layout, job.device), "p2p", job))
    return facts[job.rank], printed.getvalue()


def test_two_nodes_with_a_slow_rank(tmp_path):
    facts, (printed, *others) = zip(*run_ranks(4, examined, tmp_path / "site.yaml"), strict=True)
    message = links.MESSAGE_BYTES["cpu"] / 1e9
    assert [(*row[:3], round(row.gb_per_s / message, 6)) for row in facts[1].collectives] == [
        ("tp", "all-gather", (0, 1), 1 / 2),
        ("tp", "reduce-scatter", (0, 1), 1 / 2),
        ("sp", "all-to-all", (1, 3), 1 / 2),
        ("FSDP (sp)", "all-gather", (1, 3), 1 / 2),
        ("FSDP (sp)", "reduce-scatter", (1, 3), 1 / 2),
        ("replicas", "all-reduce", (0, 1), 1),
        ("pp", "send", (1, 3), 1),
        ("ring", "send", (0, 1, 2, 3), 1),
        ("FSDP (ring)", "all-gather", (0, 1, 2, 3), 3 / 4),
        ("FSDP (ring)", "reduce-scatter", (0, 1, 2, 3), 3 / 4),
    ]
    assert facts[1].links == {0: message, 3: message}
    assert facts[1].rates["fp32 matmuls"] == 2 * rates.MATMUL_SIZE["cpu"] ** 3 / 1e12
    assert printed.count(" is slow") == 1 and "warning: rank 2 on n1 is slow" in printed
    assert "2 ranks on 2 nodes" in printed and not any(others)
    hardware = load_hardware(str(tmp_path / "site.yaml"))
    assert (hardware.device, hardware.devices_per_node) == ("cpu", 2)
    assert hardware.network_gb_per_s == pytest.approx(message, rel=1e-3)


def test_a_kernel_that_disagrees_is_passed_over_and_one_that_is_asked_for_must_run(monkeypatch):
    def marks(**asked):
        verdicts = judge_kernels(KernelsConfig(**asked), Needs(torch.device("cpu"), torch.float32, 16))
        return {f"{v.key}={v.name}": "chosen" if v.chosen else v.text for v in verdicts if v.chosen or v.wrong}

    assert marks() == dict.fromkeys(["attention=cpu", "adam=torch", "norm=torch"], "chosen")
    forward = CpuFlash.forward
    monkeypatch.setattr(CpuFlash, "forward", lambda self, q, *rest: forward(self, q * 1.1, *rest))
    found = marks(adam="apex")
    assert found.keys() == {"attention=cpu", "attention=matmuls", "adam=apex", "norm=torch"}
    assert found["attention=matmuls"] == "chosen" and "is off by" in found["attention=cpu"]
    assert found["adam=apex"].startswith("cannot run: it needs a GPU") and found["adam=apex"].endswith("NVIDIA/apex`")
