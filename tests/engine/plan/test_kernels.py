"""The planner's choice of kernel against the engine's own."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.plan import kernels
from ithaca.engine.plan.documents import Documents
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.hardware import load_hardware
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.runtime.backends import needs_of
from ithaca.engine.runtime.setup import DTYPES
from ithaca.models.attention.kernels import KERNELS, Cudnn, choose_kernel
from tests.engine.test_slow_attention import machine

LIBRARIES = [(), ("flash2",), ("flash4",), ("flash3",), ("flash2", "flash3", "flash4")]
CAPABILITIES = [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]


@pytest.mark.parametrize(
    "keys",
    [
        *(f"model.head_dim={size} train.deterministic={on}" for size in (100, 128, 192, 256) for on in (False, True)),
        "train.dtype=fp32",
    ],
)
def test_the_plan_takes_the_kernel_that_the_engine_takes(monkeypatch, keys):
    config = load_config("llama3.2-1b", ["train.dtype=bf16", *keys.split()])
    for (major, minor), installed in product(CAPABILITIES, LIBRARIES):
        needs = needs_of(config, machine(monkeypatch, (major, minor), installed), DTYPES[config.train.dtype])
        hardware = load_hardware("h100").model_copy(update={"compute_capability": float(f"{major}.{minor}")})
        planned = kernels.choose_kernels(config, hardware, frozenset(installed))
        assert planned.attention == choose_kernel("auto", needs).key, (major, minor, installed)


def test_cudnn_takes_the_same_documents():
    (cudnn,) = (kernel for kernel in KERNELS if isinstance(kernel, Cudnn))
    assert all(kernels.cudnn_shortest(heads) == cudnn.shortest_for(heads) for heads in range(1, 200))


@pytest.mark.parametrize(
    ("keys", "installed", "length", "tflops"),
    [
        ("", [], 8192, 455),
        ("", [], 2048, 270),
        ("", ["flash4"], 2048, 455),
        ("kernels.attention=torch", ["flash4"], 8192, 270),
        ("kernels.attention=flash3", [], 2048, 455),
        ("train.deterministic=true", [], 8192, 270),
        ("model.sliding_window=8000", [], 8192, 270),
    ],
)
def test_attention_runs_at_its_kernels_rate(keys, installed, length, tflops):
    config = load_config("llama3.1-8b-8k", keys.split())
    cluster = replace(cluster_for(config, 8, "h100"), libraries=frozenset(installed))
    plan = plan_for(config, cluster, Documents([np.full(8192 // length, length)], 1, ""))
    flops = 12 * 32 * 4096 * (length + 1) / 2 * config.step_tokens / 8
    assert flops / plan.seconds["attention"] / 1e12 == pytest.approx(tflops, rel=1e-3)
