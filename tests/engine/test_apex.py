"""Our side of apex: the refusals, and our one call of its AdamW kernel. Nothing here runs apex: it is not on PyPI."""

import inspect
import sys
import types

import pytest
import torch

from ithaca.engine.optim.adamw import AdamW
from ithaca.engine.optim.fused_adamw import choose_adam
from ithaca.engine.optim.self_test import self_test_adam
from ithaca.engine.optim.sharded import ShardedOptimizer
from ithaca.models.ops.norms import choose_norm
from ithaca.models.self_test import normal_numbers
from ithaca.models.spec import Param
from ithaca.parallel_state import ProcessGroupManager
from ithaca.parallel_state.errors import Refusal
from tests.models.attention.test_kernels import pretend_gpu

CPU = torch.device("cpu")
BUILT = "import types; multi_tensor_applier = types.SimpleNamespace(available={})"


@pytest.mark.parametrize(
    "files, said",
    [
        ({"__init__.py": "import pyramid"}, "PyPI's unrelated"),
        ({"__init__.py": "", "multi_tensor_apply.py": BUILT.format(False)}, "without its CUDA extensions"),
        ({"__init__.py": "raise OSError('libcudart.so.12')", "multi_tensor_apply.py": ""}, "libcudart"),
    ],
)
@pytest.mark.parametrize("choose", [choose_adam, choose_norm])
def test_an_unusable_apex_is_refused(monkeypatch, tmp_path, choose, files, said):
    (tmp_path / "apex").mkdir()
    for name, text in files.items():
        (tmp_path / "apex" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    for name in "apex", "apex.multi_tensor_apply":
        monkeypatch.setitem(sys.modules, name, None)  # so that what is imported now is forgotten afterwards
        del sys.modules[name]
    assert choose("torch", CPU) == "torch"
    with pytest.raises(Refusal, match=f"{said}.*github.com/NVIDIA/apex.*=torch"):
        choose("apex", pretend_gpu(monkeypatch, (9, 0)))
    with pytest.raises(Refusal, match="needs a GPU"):
        choose("apex", CPU)


def multi_tensor_adam(chunk, flag, tensors, lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay, /):
    """The signature, the demands and the arithmetic of the kernel in apex's csrc/multi_tensor_adam.cu."""
    assert flag.dtype == torch.int32 and all(type(x) is int for x in (chunk, step, decoupled, corrects_bias))
    assert tensors[0], "it refuses an empty list"
    for four in zip(*tensors, strict=True):
        assert all(x.is_contiguous() and (x.dtype, x.numel()) == (torch.float32, four[0].numel()) for x in four)
        grad, weight, exp_avg, exp_avg_sq = four
        grad = grad if decoupled else grad + decay * weight
        exp_avg.lerp_(grad, 1 - beta1)
        exp_avg_sq.lerp_(grad.square(), 1 - beta2)
        mean, square = exp_avg / (1 - corrects_bias * beta1**step), exp_avg_sq / (1 - corrects_bias * beta2**step)
        weight -= lr * (mean / (square.sqrt() + eps) + decoupled * decay * weight)


def install(monkeypatch, kernel):
    """There is no `apex.optimizers` here, so any use of apex beyond this kernel fails."""
    applier = types.SimpleNamespace(multi_tensor_applier=lambda function, *arguments: function(65536, *arguments))
    monkeypatch.setitem(sys.modules, "apex.multi_tensor_apply", applier)
    monkeypatch.setitem(sys.modules, "amp_C", types.SimpleNamespace(multi_tensor_adam=kernel))


@pytest.mark.parametrize("offload", [False, True])
def test_a_state_from_apex_resumes_without_it(monkeypatch, offload):
    def train(*backends):
        normal, state = normal_numbers(CPU, torch.float32), None
        weights = {"matrix": torch.nn.Parameter(normal(5, 4)), "vector": torch.nn.Parameter(normal(3))}
        params = {name: Param(tuple(weight.shape), role=name) for name, weight in weights.items()}
        for backend in backends:
            optimizer = ShardedOptimizer(AdamW(), weights, params, ProcessGroupManager.alone(CPU), offload, backend)
            if state:
                optimizer.state, optimizer.updates = state
            for _ in range(2):
                strided = {name: normal(*weight.shape, 2)[..., 0] for name, weight in weights.items()}
                grads = strided if backend == "apex" else {name: x.contiguous() for name, x in strided.items()}
                optimizer.step(grads, 0.1, grad_norm=3)
            state = optimizer.state, optimizer.updates
        return weights, state

    install(monkeypatch, multi_tensor_adam)
    torch.testing.assert_close(train("apex", "torch", "apex"), train("torch", "torch", "torch"))


@pytest.mark.parametrize("fault", [{"step": 1}, {"decoupled": 0}, {"corrects_bias": 0}, {"eps": 1e-8}, {"decay": 0}])
def test_the_self_test_passes_a_sound_adam_and_catches_a_faulty_one(monkeypatch, fault):
    def faulty(*arguments):
        named = inspect.signature(multi_tensor_adam).bind(*arguments).arguments
        multi_tensor_adam(*(named | fault).values())

    install(monkeypatch, multi_tensor_adam)
    assert self_test_adam("torch", CPU) is None and self_test_adam("apex", CPU) is None
    install(monkeypatch, faulty)
    assert "is off by" in self_test_adam("apex", CPU)
