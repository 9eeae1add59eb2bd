"""Our side of apex: the refusals, and the state that stays ours. The stand-in here says nothing of apex's kernels."""

import sys
import types

import pytest
import torch

from ithaca.engine.config.schema import OptimizerConfig
from ithaca.engine.optimizer import AdamW, choose_adam, prove_adam
from ithaca.models.norms import choose_norm
from ithaca.models.proof import normal_numbers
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


class StepInTheGroup(torch.optim.AdamW):
    """torch's AdamW, counting its steps where apex does."""

    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            self.state[weight]["step"] = torch.tensor(float(group["step"]))
        super().step()
        group["step"] += 1


def install(monkeypatch, optimizer):
    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=optimizer))


@pytest.mark.parametrize("offload", [False, True])
def test_a_state_from_apex_resumes_without_it(monkeypatch, offload):
    def train(*backends):
        normal, state = normal_numbers(CPU, torch.float32), None
        weights = {"matrix": torch.nn.Parameter(normal(5, 4)), "vector": torch.nn.Parameter(normal(3))}
        for backend in backends:
            optimizer = AdamW(weights, OptimizerConfig(), offload, backend)
            if state:
                optimizer.exp_avg, optimizer.exp_avg_sq, optimizer.updates = state
            for _ in range(2):
                optimizer.step({name: normal(*weight.shape) for name, weight in weights.items()}, 0.1, grad_norm=3)
            state = optimizer.exp_avg, optimizer.exp_avg_sq, optimizer.updates
        assert all(weight.grad is None for weight in weights.values())
        return weights, state

    install(monkeypatch, StepInTheGroup)
    torch.testing.assert_close(train("apex", "torch", "apex"), train("torch", "torch", "torch"))


@pytest.mark.parametrize("fault", [{"step": 0}, {"decoupled_weight_decay": False}, {"eps": 1e-8}, {"weight_decay": 0}])
def test_the_proof_passes_a_sound_adam_and_catches_a_faulty_one(monkeypatch, fault):
    class Faulty(StepInTheGroup):
        def step(self):
            self.param_groups[0].update(fault)
            super().step()

    install(monkeypatch, StepInTheGroup)
    assert prove_adam("torch", CPU) is None and prove_adam("apex", CPU) is None
    install(monkeypatch, Faulty)
    assert "is off by" in prove_adam("apex", CPU)
