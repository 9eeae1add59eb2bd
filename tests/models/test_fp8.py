import sys
import types
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao.float8 import Float8LinearConfig, LinearMMConfig, ScaledMMConfig
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

from ithaca.engine.runtime.flat_weights import FlatWeights
from ithaca.models.ops import fp8, nf4
from ithaca.models.ops.linears import Linear, Ops
from ithaca.models.self_test import normal_numbers
from ithaca.parallel_state.errors import Refusal
from ithaca.parallel_state.manager import Group
from tests.models.attention.test_kernels import pretend_gpu

CPU = torch.device("cpu")


def products(x, weight, grad, backend, skipped=None):
    leaves = [leaf.detach().requires_grad_() for leaf in (x, weight)]
    y = Ops(fp8=backend, skipped=skipped).row(leaves[0], Linear(leaves[1], None))
    return [y.detach(), *torch.autograd.grad(y, leaves, grad)]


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


def test_the_operands_fit_torchs_scaled_matmul_on_a_gpu(monkeypatch):
    """Its meta kernel checks the layouts and the multiples of 16."""
    scaled_mm = fp8.scaled_mm
    monkeypatch.setattr(fp8, "scaled_mm", lambda *args, out, **kwargs: out.copy_(scaled_mm(*args, **kwargs)))
    x, weight, grad = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(5, 70), (9, 70), (5, 9)])

    def both(matrix, dtype):
        return fp8.cast(matrix, fp8.scale_of(matrix, dtype), dtype, "torchao")

    xs, weights, grads = both(x, fp8.E4M3), both(weight, fp8.E4M3), both(grad, fp8.E5M2)
    for left, right, like in (xs[0], weights[0], grad), (grads[0], weights[1], x), (grads[1], xs[1], weight):
        assert fp8.product(left, right, like.shape, like.dtype, "torchao").shape == like.shape


@pytest.mark.parametrize("tokens, outputs", [(0, 3), (4, 0), (4, 3)])
def test_nothing_and_zeros_give_zeros(tokens, outputs):
    operands = torch.zeros(tokens, 5), torch.zeros(outputs, 5), torch.zeros(tokens, outputs)
    torch.testing.assert_close(products(*operands, "emulated"), products(*operands, "off"), atol=0, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_clamped_away(value):
    assert (
        not products(torch.tensor([[1.0, value]]), torch.ones(3, 2), torch.ones(1, 3), "emulated")[0].isfinite().any()
    )


def operands(tokens=20, inputs=32, outputs=48):
    normal = normal_numbers(CPU, torch.float32)
    return normal(tokens, inputs), normal(outputs, inputs), normal(tokens, outputs)


def test_a_skipped_matmul_gives_zeros_and_the_same_gradients():
    (y, *found), (_, *expected) = (products(*operands(), "emulated", skipped) for skipped in ("row", None))
    assert not y.any() and all(map(torch.equal, found, expected))


@pytest.mark.parametrize("learns", [True, False])
def test_tokens_are_cast_once_and_saved_in_fp8_if_the_weight_learns(learns):
    (x, weight, grad), saved = operands(), []
    with (
        mock.patch.object(fp8, "_cast", wraps=fp8._cast) as cast,
        torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept),
    ):
        Ops(fp8="emulated").row(x.requires_grad_(), Linear(weight.requires_grad_(learns), None)).backward(grad)
    casts = [(call.args[0].shape, *call.args[3:]) for call in cast.call_args_list]
    assert [each for each in casts if each[0] != weight.shape] == [(x.shape, True, learns), (grad.shape, True, learns)]
    assert [kept.dtype for kept in saved if kept.dim() and kept is not weight] == [fp8.E4M3] * learns


def test_the_compilers_tracer_gets_the_same_results():
    ops = Ops(fp8="emulated")

    def two_linears(x, first, second):
        return ops.row(ops.column(x, Linear(first, None))[0].tanh(), Linear(second, None))

    x, weight, _ = operands(inputs=20)
    leaves = [leaf.requires_grad_() for leaf in (x, weight, weight.T.clone())]
    eager, traced = (f(*leaves) for f in (two_linears, torch.compile(two_linears, backend="aot_eager", fullgraph=True)))
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, leaves, x)] for y in (traced, eager)), atol=0, rtol=0)


def test_a_packed_weight_is_rounded_as_its_values_are():
    x, weight, grad = operands(inputs=64)
    packed, x = nf4.quantize(weight), x[:, :40].requires_grad_()
    y = Ops(fp8="emulated").row(x, Linear(packed, None, first_column=8))
    expected = products(x, nf4.dequantize(packed, 64, x.dtype)[:, 8:48], grad, "emulated")
    assert torch.equal(y, expected[0]) and torch.equal(torch.autograd.grad(y, x, grad)[0], expected[1])


def in_one_buffer(**weights):
    empty = {name: torch.nn.Parameter(weight.to("meta")) for name, weight in weights.items()}
    flat = FlatWeights(empty, Group(), CPU, torch.float32)
    for name, weight in weights.items():
        flat.shards[name].copy_(weight)
    return flat


@pytest.mark.parametrize("backend", ["emulated", "torchao"])
@pytest.mark.parametrize("inputs, rows", [(32, slice(None)), (24, slice(None)), (32, slice(8, 16))])
def test_gradients_are_summed_in_the_main_grad(backend, inputs, rows):
    """The matmul can write there only in the first case. The second is padded, and the third's rows lie apart."""
    x, weight, _ = operands(inputs=inputs)
    flat, expected = in_one_buffer(a=weight[:24], b=weight[24:]), torch.zeros(2, 24, inputs)
    linears = [Linear(each[rows], None, has_main_grad=True) for each in flat.parameters.values()]
    for tokens in x.requires_grad_().chunk(2):
        y = torch.cat(Ops(fp8=backend).column(tokens, *linears), dim=1)
        y.backward(y.detach())
        matrix = torch.cat([linear.weight for linear in linears])
        expected[:, rows] += products(tokens, matrix, y.detach(), backend)[2].unflatten(0, (2, -1))
    assert all(each.grad is None for each in flat.parameters.values())
    torch.testing.assert_close(flat.reduce().wait(), expected.flatten())


def test_a_weights_scale_is_found_once_and_forgotten_on_release():
    x, weight, grad = operands()
    flat = in_one_buffer(weight=weight)
    for growth in 1, 1000:
        flat.shards["weight"].mul_(growth)
        flat.release()
        flat.gather()
        expected = products(x, weight * growth, grad, "emulated")
        with mock.patch.object(fp8, "scale_of", wraps=fp8.scale_of) as scale_of:
            for _ in range(2):
                assert all(map(torch.equal, products(x, flat.parameters["weight"], grad, "emulated"), expected))
        assert sum(call.args[0].shape == weight.shape for call in scale_of.call_args_list) == 1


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
    install_engine(lambda a, b, out_dtype, layout, accumulate: None)
    assert fp8.fp8_candidates("auto", h100) == ["transformer_engine", "torchao"]
    install_engine(lambda a, b, workspace, out_dtype, layout, accumulate: None)
    assert "too old" in refused("transformer_engine", h100)
    install_engine(None)
    assert fp8.fp8_candidates("auto", h100) == ["torchao"]
    assert "transformer-engine[pytorch]" in refused("transformer_engine", h100)
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    assert all(".[fp8]" in refused(asked, h100) for asked in ("auto", "torchao", "emulated"))
