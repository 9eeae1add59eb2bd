"""Which kernel linear attention gets, what start-up and the doctor say, and the faults that its self-test sees."""

import types

import pytest
import torch

from ithaca.engine import load_config
from ithaca.engine.doctor import kernels as doctor
from ithaca.engine.runtime.backends import choose_backends, delta_needs_of, needs_of
from ithaca.engine.runtime.slow_linear_attention import slow_linear_attention_warning
from ithaca.models.attention.kernels import Matmuls, Needs
from ithaca.models.delta.documents import Documents
from ithaca.models.delta.kernels import Chunked, DeltaNeeds, Fla, fla
from ithaca.models.delta.self_test import self_test_linear_attention
from ithaca.models.self_test import self_test_attention
from ithaca.parallel_state.errors import Refusal
from tests.long_context.reference import DEEPSEEK, assert_matches
from tests.models.attention.test_kernels import pretend_gpu

CPU = torch.device("cpu")
NEEDS = DeltaNeeds(CPU, torch.bfloat16, 3, 2, 16, 8, in_pieces=True)  # It has the dtype with the widest tolerance.
SMALL = "model.linear_num_key_heads=2 model.linear_num_value_heads=2 model.linear_key_head_dim=8 model.head_dim=16"


class Faulty(Chunked):
    tuning_tokens = 5

    def __init__(self, inputs=lambda x: x, state=lambda x: x, last=lambda x: x):
        self.inputs, self.state, self.last = inputs, state, last

    def segment(self, inputs, state):
        out, last = super().segment(self.inputs(inputs), self.state(state))
        return out, self.last(last)


class OneDocument(Chunked):
    def documents(self, inputs, documents):
        return super().documents(inputs, Documents([0, len(inputs.v)], CPU))


FAULTS = {
    "documents run together": (OneDocument(), "the output for packed documents"),
    "Q scaled again": (Faulty(lambda x: x._replace(q=x.q / 4)), "the output"),
    "a decay in base 2": (Faulty(lambda x: x._replace(g=x.g * 0.693)), "the output"),
    "key heads dealt in turn": (Faulty(lambda x: x._replace(q=x.q.repeat(1, 2, 1), k=x.k.repeat(1, 2, 1))), "output"),
    "no gradient of the decay": (Faulty(lambda x: x._replace(g=x.g.detach() + 0 * x.g.exp())), "the decay"),
    "no first state": (Faulty(state=lambda x: x * 0), "the output for a document's first piece"),
    "no gradient of the first state": (Faulty(state=lambda x: x.detach() + 0 * x), "of the first state"),
    "no gradient through the last state": (Faulty(last=lambda x: x.detach() + 0 * x), "gradient of K for a doc"),
    "no wide values": (Faulty(lambda x: x._replace(v=x.v * (torch.arange(x.v.shape[2]) < 8))), "a later piece"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_kernel_passes_and_leaves_the_random_state_alone(dtype):
    state = torch.get_rng_state()
    with torch.no_grad():
        assert self_test_linear_attention(Faulty(), [NEEDS._replace(dtype=dtype)]) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_test_catches_a_fault(fault):
    kernel, words = FAULTS[fault]
    verdict = self_test_linear_attention(kernel, [NEEDS])
    assert "is off by" in verdict and words in verdict


def test_attention_is_tested_on_the_narrow_values_that_it_claims_to_take():
    class IgnoresStrides(Matmuls):
        def forward(self, q, k, v, mask):
            packed = v.as_strided(v.shape, v.contiguous().stride()) if v.shape[2] < q.shape[2] else v
            return super().forward(q, k, packed, mask)

    needs = needs_of(load_config("deepseek-v3"), CPU, torch.bfloat16)
    assert (needs.head_size, needs.value_size) == (192, 128)
    needs = Needs(CPU, torch.bfloat16, 24, value_size=16)
    assert self_test_attention(Matmuls(), needs) is None
    assert "is off by" in self_test_attention(IgnoresStrides(), needs)


def test_latent_attention_matches_transformers_with_values_that_are_not_padded():
    assert_matches("ring2", DEEPSEEK | {"qk_nope_head_dim": 8}, kernels={"attention": "matmuls"})


def test_the_chunks_of_documents():
    assert Documents([0, 1, 65, 195], CPU).chunks.tolist() == [[0, 0], [1, 0], [2, 0], [2, 1], [2, 2]]


def chosen_and_said(monkeypatch, keys="", capability=(9, 0), installed=True, triton=(3, 7, 1)):
    device, config = pretend_gpu(monkeypatch, capability), load_config("qwen3.5-9b", keys.split())
    monkeypatch.setattr(Fla, "missing", lambda _: None if installed else "it is not installed")
    monkeypatch.setattr(fla, "_triton_version", lambda: triton)
    backends = choose_backends(config, device, torch.bfloat16, self_test=False)
    assert f"linear attention: {backends.linear_attention.name}" in str(backends)
    needs = delta_needs_of(config, device, torch.bfloat16)
    said = slow_linear_attention_warning(config.kernels.linear_attention, backends.linear_attention, needs)
    return backends.linear_attention.key, said


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({}, None),
        ({"capability": (8, 0), "triton": (3, 6, 0)}, None),
        ({"installed": False}, 'it is not installed. It installs with `pip install -e ".[fla]"`'),
        ({"triton": (3, 6, 0)}, "needs Triton 3.7.1 or newer"),
        ({"keys": "train.deterministic=true"}, "cannot do train.deterministic=true"),
        ({"keys": "model.linear_key_head_dim=512"}, "keys up to 256 wide"),
        ({"keys": "kernels.linear_attention=torch"}, "Set kernels.linear_attention=auto"),
    ],
)
def test_a_gpu_that_does_not_get_fla_is_told_why(monkeypatch, machine, words):
    key, said = chosen_and_said(monkeypatch, **machine)
    assert (key, said) == ("fla", None) if words is None else key == "torch" and "slow" in said and words in said


def test_the_key_is_refused_where_it_cannot_work(monkeypatch):
    with pytest.raises(Refusal, match=r"linear_attention=fla cannot run here: it is not installed\. It installs with"):
        chosen_and_said(monkeypatch, "kernels.linear_attention=fla", installed=False)
    with pytest.raises(Refusal, match="this llama has no linear attention"):
        load_config("tiny", ["kernels.linear_attention=torch"])


def test_a_library_that_disagrees_is_passed_over_and_the_doctor_shows_it(monkeypatch):
    def wrong(*, q, k, v, g, beta, **_):
        return v + sum(x.sum() for x in (q, k, g, beta)), None

    monkeypatch.setattr(Fla, "unfit", lambda *_: None)
    monkeypatch.setattr(Fla, "missing", lambda *_: None)
    monkeypatch.setattr(Fla, "tuning_tokens", 0)
    monkeypatch.setattr(fla, "import_module", lambda _: types.SimpleNamespace(chunk_gated_delta_rule=wrong))
    config = load_config("qwen3.5-9b", SMALL.split())
    backends = choose_backends(config, CPU, torch.float32, self_test=True)
    assert backends.linear_attention.key == "torch" and "flash-linear-attention is off by" in backends.passed_over[0]
    needs = needs_of(config, CPU, torch.float32), delta_needs_of(config, CPU, torch.float32)
    verdicts = [each for each in doctor.judge_kernels(config.kernels, *needs) if each.key == "linear_attention"]
    assert [(each.name, each.chosen, each.wrong) for each in verdicts] == [("fla", False, True), ("torch", True, False)]
