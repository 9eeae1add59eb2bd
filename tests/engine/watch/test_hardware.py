import resource

import pytest
import torch

from ithaca.engine.watch.hardware import peak_flops, peak_memory_bytes
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("cpu", None),
    ],
)
def test_gpus_are_told_apart_by_name(name, tflops):
    assert peak_flops(name, "bf16") == (tflops and tflops * 1e12)


def test_the_peak_follows_the_dtype():
    assert peak_flops("NVIDIA H200", "fp32") == 67e12
    assert peak_flops("NVIDIA H200", "int4") is None


def hold_and_free(size):
    before = peak_memory_bytes(torch.device("cpu"))
    torch.ones(size, dtype=torch.uint8)
    return before, peak_memory_bytes(torch.device("cpu")), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def test_the_peak_remembers_memory_that_was_freed():
    [(before, after, by_rusage)] = run_ranks(1, hold_and_free, 2**27)
    assert after - before == pytest.approx(2**27, rel=0.1)
    assert after == pytest.approx(by_rusage, rel=0.02)
