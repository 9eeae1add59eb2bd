import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao.float8 import Float8LinearConfig, LinearMMConfig, ScaledMMConfig
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

from ithaca.models.ops import fp8
from ithaca.models.self_test import normal_numbers
from ithaca.parallel_state.errors import Refusal
from tests.models.attention.test_kernels import pretend_gpu

CPU = torch.device("cpu")


def products(x, weight, grad, backend):
    return [
        fp8.forward(x, weight, backend),
        fp8.input_gradient(grad, weight, backend),
        fp8.weight_gradient(grad, x, backend),
    ]


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_size_gives_what_torchaos_own_linear_does(tokens, inputs, outputs, dtype):
    normal = normal_numbers(CPU, dtype)
    x, weight, grad = normal(inputs, tokens).T, normal(outputs, 2 * inputs)[:, ::2], 1e-6 * normal(tokens, outputs)
    leaves = x.requires_grad_(), weight.requires_grad_()
    configs = LinearMMConfig(*[ScaledMMConfig(emulate=True)] * 3), Float8LinearConfig(round_scales_to_power_of_2=True)
    y = matmul_with_hp_or_float8_args.apply(x, weight.T, *configs)
    expected = [y, *torch.autograd.grad(y, leaves, grad)]
    for backend in "emulated", "torchao":  # the second goes through torch's scaled matmul, as on a GPU
        for found, wanted in zip(products(x, weight, grad, backend), expected, strict=True):
            assert found.is_contiguous() and not found.requires_grad
            torch.testing.assert_close(
                found, wanted, rtol=torch.finfo(dtype).eps, atol=1e-6 * wanted.abs().max().item()
            )


def test_the_operands_fit_torchs_scaled_matmul_on_a_gpu():
    """Its meta kernel checks the layouts and the multiples of 16."""
    x, weight, grad = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(5, 70), (9, 70), (5, 9)])
    assert [y.shape for y in products(x, weight, grad, "torchao")] == [grad.shape, x.shape, weight.shape]


@pytest.mark.parametrize("tokens, outputs", [(0, 3), (4, 0), (4, 3)])
def test_nothing_and_zeros_give_zeros(tokens, outputs):
    operands = torch.zeros(tokens, 5), torch.zeros(outputs, 5), torch.zeros(tokens, outputs)
    torch.testing.assert_close(products(*operands, "emulated"), products(*operands, "off"), atol=0, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_clamped_away(value):
    assert not fp8.forward(torch.tensor([[1.0, value]]), torch.ones(3, 2), "emulated").isfinite().any()


def test_auto_prefers_transformer_engine_and_refusals_give_the_way_out(monkeypatch):
    def refused(asked, device):
        with pytest.raises(Refusal, match=f"kernels.fp8={asked} .*kernels.fp8=off") as caught:
            fp8.fp8_candidates(asked, device)
        return str(caught.value)

    def install_engine(general_gemm):
        module = general_gemm and types.SimpleNamespace(general_gemm=general_gemm)
        monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.cpp_extensions", module)

    assert [fp8.fp8_candidates(asked, CPU) for asked in ("off", "emulated")] == [["off"], ["emulated"]]
    assert "needs a GPU" in refused("auto", CPU)
    assert "8.9 or more, and this one has 8.0" in refused("torchao", pretend_gpu(monkeypatch, (8, 0)))
    h100 = pretend_gpu(monkeypatch, (9, 0))
    install_engine(lambda a, b, out_dtype, layout: None)
    assert fp8.fp8_candidates("auto", h100) == ["transformer_engine", "torchao"]
    install_engine(lambda a, b, workspace, out_dtype, layout: None)
    assert "too old" in refused("transformer_engine", h100)
    install_engine(None)
    assert fp8.fp8_candidates("auto", h100) == ["torchao"]
    assert "transformer-engine[pytorch]" in refused("transformer_engine", h100)
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    assert all(".[fp8]" in refused(asked, h100) for asked in ("auto", "torchao", "emulated"))
