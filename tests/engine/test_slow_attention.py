"""What start-up and the doctor say on a GPU whose fastest variable-length kernel is not in use."""

import types

import pytest
import torch

from ithaca.engine import load_config
from ithaca.engine.doctor import kernels as doctor
from ithaca.engine.plan.estimate import Plan
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.runtime.backends import choose_backends, needs_of
from ithaca.engine.runtime.setup import Runtime
from ithaca.engine.runtime.summary import warnings
from ithaca.models.attention.kernels import Flash2, Flash3, Flash4
from ithaca.models.execution import Execution
from ithaca.models.memory import MemoryOptions
from tests.models.attention.test_kernels import pretend_gpu

H100, A100 = (9, 0), (8, 0)
INSTALL = 'pip install -e ".[flash4]"'


def machine(monkeypatch, capability, installed=()):
    for kernel in Flash2, Flash3, Flash4:
        monkeypatch.setattr(kernel, "missing", lambda self: None if self.key in installed else "it is not installed")
    return pretend_gpu(monkeypatch, capability)


def said(device, overrides):
    config = load_config("llama3.1-8b", ["data.seq_len=8K", *overrides.split()])
    groups = types.SimpleNamespace(device=device, layout=config.parallel.layout(8))
    backends = choose_backends(config, device, torch.bfloat16, self_test=False)
    plan = Plan(config, groups.layout, MemoryOptions(), cluster_for(config, 8, "h100"))
    runtime = Runtime(plan, Execution(groups=groups, kernel=backends.attention, dtype=torch.bfloat16), backends)
    return [line for line in warnings(config, runtime) if "FlashAttention" in line]


@pytest.mark.parametrize(
    "overrides, slow, loss",
    [
        ("", "attention over documents under 2,896 tokens runs", "5%"),
        ("parallel.sp=8 data.seq_len=128K", "attention over documents under 11,585 tokens runs", "16%"),
        ("parallel.ring=8 data.seq_len=128K", "ring's blocks", "53%"),
        ("data.document_mask=false data.seq_len=2K", "attention runs", "4%"),
        ("data.document_mask=false model.sliding_window=4096", "attention in sliding windows runs", "10%"),
        ("data.document_mask=false train.deterministic=true", "attention runs", "12%"),
    ],
)
def test_an_h100_without_flash4_is_told_what_it_loses(monkeypatch, overrides, slow, loss):
    (line,) = said(machine(monkeypatch, H100), overrides)
    assert slow in line and f"up to {loss} longer" in line
    assert "estimate" in line and "it is not installed" in line and INSTALL in line


@pytest.mark.parametrize(
    "capability, installed, overrides",
    [
        (H100, ["flash4"], ""),
        (H100, ["flash3"], ""),
        (H100, [], "data.document_mask=false"),  # cuDNN takes every sample whole
        (H100, [], "data.seq_len=256"),  # attention is too small a part of the step
        (A100, [], ""),
        ((12, 0), [], ""),
        ((10, 0), [], "model.head_dim=192"),  # FlashAttention 4 could not do it
    ],
)
def test_nothing_is_said_where_nothing_is_lost(monkeypatch, capability, installed, overrides):
    assert said(machine(monkeypatch, capability, installed), overrides) == []


def test_a_slower_kernel_that_is_asked_for_is_pointed_to_auto(monkeypatch):
    (line,) = said(machine(monkeypatch, H100, ["flash4"]), "kernels.attention=torch")
    assert "Set kernels.attention=auto" in line and "not installed" not in line


@pytest.mark.parametrize("installed, told", [([], ["flash4"]), (["flash3"], [])])
def test_the_doctor_says_what_the_missing_kernel_would_gain(monkeypatch, installed, told):
    config = load_config("llama3.1-8b", [])
    needs = needs_of(config, machine(monkeypatch, H100, installed), torch.bfloat16)
    for test in "self_test_attention", "self_test_fp8", "self_test_adam", "self_test_norm":  # They need the GPU itself.
        monkeypatch.setattr(doctor, test, lambda *_: None)
    monkeypatch.setattr(doctor, "fp8_candidates", lambda *_: [])  # Importing its libraries takes seconds.
    verdicts = doctor.judge_kernels(config.kernels, needs)
    assert [each.name for each in verdicts if "1.7 times as long" in each.text and INSTALL in each.text] == told
