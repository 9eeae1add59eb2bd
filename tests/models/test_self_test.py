"""Each self-test passes a sound back end and catches the faults that an adapter could have."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ithaca.models import self_test
from ithaca.models.attention.kernels import CpuFlash, Matmuls, Needs
from ithaca.models.self_test import (
    self_test_attention,
    self_test_fp8,
    self_test_main_grad,
    self_test_norm,
    self_tested_kernel,
)
from ithaca.parallel_state.errors import Failure

CPU = torch.device("cpu")
NEEDS = Needs(CPU, torch.bfloat16, 16, windowed=True)  # the dtype with the widest tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_back_ends_pass_and_leave_the_random_state_alone(dtype):
    state = torch.get_rng_state()
    with torch.no_grad():
        verdicts = [self_test_attention(kernel, NEEDS._replace(dtype=dtype)) for kernel in (CpuFlash(), Matmuls())]
        verdicts += [self_test_fp8("emulated", CPU, dtype), self_test_norm("torch", CPU, dtype)]
    assert verdicts == [None] * 4 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_transformers_model_may_have_a_dtype_that_runs_do_not(dtype):
    assert self_tested_kernel(NEEDS._replace(dtype=dtype)).name == CpuFlash().name


class Faulty(Matmuls):
    def __init__(self, mask=lambda mask: mask, result=lambda out, lse: (out, lse), backward=None):
        super().__init__()
        self.mask, self.result, self.before_backward = mask, result, backward or (lambda *arguments: arguments)

    def forward(self, q, k, v, mask):
        return self.result(*super().forward(q, k, v, self.mask(mask)))

    def backward(self, *arguments):
        return super().backward(*self.before_backward(*arguments))


class HeadsInTurn(Matmuls):
    def forward(self, q, k, v, mask):
        return super().forward(q, k.repeat(1, 2, 1), v.repeat(1, 2, 1), mask)


def one_document(mask):
    return replace(mask, cu_seqlens_q=(0, mask.cu_seqlens_q[-1]), cu_seqlens_k=(0, mask.cu_seqlens_k[-1]))


def aligned_top_left(mask):
    surplus = mask.cu_seqlens_k[-1] - mask.cu_seqlens_q[-1]
    return mask if mask.window_left is None else replace(mask, window_left=mask.window_left + surplus)


def own_softmax(grad, q, k, v, out, lse, mask):
    return grad, q, k, v, *Matmuls().forward(q, k, v, mask), mask


def ignores_strides(*arguments):
    lse = arguments[5]
    return *arguments[:5], lse.as_strided(lse.shape, (lse.shape[1], 1)), arguments[6]


FAULTS = {
    "documents run together": (Faulty(one_document), "the output for packed documents"),
    "KV heads dealt in turn": (HeadsInTurn(), "the output for packed documents"),
    "no window": (Faulty(lambda mask: replace(mask, window_left=None)), "the output for a sliding window"),
    "a window one too wide": (
        Faulty(lambda m: replace(m, window_left=m.window_left and m.window_left + 1)),
        "a sliding window",
    ),
    "top-left alignment": (Faulty(aligned_top_left), "a window's edge"),
    "base 2": (Faulty(result=lambda out, lse: (out, lse * 1.4427)), "the log-sum-exp"),
    "a transposed log-sum-exp": (Faulty(result=lambda out, lse: (out, lse.T)), "must match"),
    "a batch axis": (Faulty(result=lambda out, lse: (out[None], lse)), "the shape [1, 461, 4, 16]"),
    "a NaN": (Faulty(result=lambda out, lse: (out.index_fill(0, torch.tensor(0), torch.nan), lse)), "nan%"),
    "no window backward": (
        Faulty(backward=lambda *x: (*x[:6], replace(x[6], window_left=None))),
        "gradient of Q for a slid",
    ),
    "the block's own softmax backward": (Faulty(backward=own_softmax), "the gradient of Q"),
    "strides ignored": (Faulty(backward=ignores_strides), "the gradient of Q"),
    "an error": (Faulty(lambda mask: mask.absent), "raised AttributeError"),
}


@pytest.mark.parametrize("kernel, said", FAULTS.values(), ids=FAULTS)
def test_a_faulty_attention_kernel_is_caught(kernel, said):
    assert said in self_test_attention(kernel, NEEDS)


def test_a_recomputed_forward_pass_gets_the_first_sound_kernel(monkeypatch):
    kernels, chosen = [Faulty(one_document), CpuFlash(), Matmuls()], []
    monkeypatch.setattr(self_test, "candidates", lambda *_: kernels)

    def layer(x):
        chosen[:] = chosen or [self_tested_kernel.__wrapped__(NEEDS._replace(dtype=torch.float32))]
        return x.square()

    x = torch.full([1], 3.0, requires_grad=True)
    with pytest.warns(UserWarning, match="packed documents.*passed over"):
        with torch.autocast("cpu", torch.bfloat16):
            y = checkpoint(layer, x, use_reentrant=False)
        y.backward()
        assert chosen == [kernels[1]] and x.grad == 6
        del kernels[1:]
        with pytest.raises(Failure, match="No attention kernel"):
            self_tested_kernel.__wrapped__(NEEDS)


def test_a_model_without_windows_needs_none():
    assert self_test_attention(FAULTS["no window"][0], NEEDS._replace(windowed=False)) is None


def unscaled(x, dtype):
    return torch.ones(())


def divides_by_zero(x, dtype):
    return (x.float().abs().max() / torch.finfo(dtype).max).log2().ceil().exp2()


@pytest.mark.parametrize("scale_of, said", [(unscaled, "the output"), (divides_by_zero, "a gradient of zeros")])
def test_faulty_fp8_scales_are_caught(monkeypatch, scale_of, said):
    monkeypatch.setattr(self_test.fp8, "scale_of", scale_of)
    assert said in self_test_fp8("emulated", CPU, torch.bfloat16)


def test_an_fp8_matmul_that_overwrites_a_sum_is_caught(monkeypatch):
    multiply_into = self_test.fp8.multiply_into
    monkeypatch.setattr(self_test.fp8, "multiply_into", lambda *args, adds=False: multiply_into(*args))
    assert "the sum of the weight's gradients" in self_test_fp8("emulated", CPU, torch.bfloat16)


@pytest.mark.parametrize(
    "norm, said",
    [
        (lambda x, weight, eps, _: torch.rms_norm(x, weight.shape, weight), "the output"),
        (lambda x, weight, eps, _: torch.rms_norm(x, x.shape[1:], None, eps) * weight, "the output"),
        (lambda x, weight, eps, _: x * (x.detach().square().mean(-1, True) + eps).rsqrt() * weight, "input's gradient"),
    ],
    ids=["its own eps", "across heads", "a constant scale"],
)
def test_a_faulty_norm_is_caught(monkeypatch, norm, said):
    monkeypatch.setattr(self_test, "rms_norm", norm)
    assert said in self_test_norm("apex", CPU, torch.bfloat16)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, None),
        (lambda total, first, a, b: total.add_(a @ b), "a first term"),
        (lambda total, first, a, b: total.copy_(a @ b + (0 if first else total.bfloat16())), "a further term"),
    ],
)
def test_a_sum_of_weight_gradients_that_reads_old_memory_or_rounds_is_caught(monkeypatch, fault, said):
    if fault:
        monkeypatch.setattr(self_test, "add_product", fault)
    problem = self_test_main_grad(CPU, torch.bfloat16)
    assert said in problem if fault else problem is None
