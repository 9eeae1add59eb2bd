import sys
import types
import typing
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.config.execution import KernelsConfig
from ithaca.models.attention.kernels import (
    KERNELS,
    CpuFlash,
    CudaFlash,
    Flash3,
    Flash4,
    Matmuls,
    Needs,
    candidates,
    choose_kernel,
    cudnn,
)
from ithaca.models.attention.masks import Mask, RingPlan
from ithaca.models.self_test import self_test_attention
from ithaca.parallel_state import torch_private
from ithaca.parallel_state.errors import Refusal
from tests.models.attention.dense import dense_attention, random_qkv_and_grad, seen_by

DOCUMENTS = (0, 5, 6, 20, 34, 48, 600)
MASKS = {
    "documents": Mask(DOCUMENTS, DOCUMENTS, causal=True, window_left=None),
    "equal rows": Mask((0, 16, 32, 48), (0, 16, 32, 48), causal=True, window_left=None),
    "a window": Mask(DOCUMENTS, DOCUMENTS, causal=True, window_left=5),
    "only itself": Mask((0, 9, 20), (0, 9, 20), causal=True, window_left=0),
    "below the diagonal": Mask((0, 7), (0, 19), causal=False, window_left=None),
    "a window below the diagonal": Mask((0, 300), (0, 320), causal=False, window_left=40),
    "more queries than keys": Mask((0, 19), (0, 7), causal=False, window_left=None),
}


def kernel_and_dense(kernel, mask, **options):
    q, k, v, grad = random_qkv_and_grad(mask.cu_seqlens_q[-1], mask.cu_seqlens_k[-1], 6, 2, 16, **options)
    k, v = torch.cat([k, v], dim=1).chunk(2, dim=1)  # strided, as they come out of the exchange
    out, lse = kernel.forward(q, k, v, mask)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double().repeat_interleave(3, dim=1)) / 4
    expected_lse = scores.masked_fill(~seen_by(mask).to(q.device), -torch.inf).logsumexp(-1)
    results = [lse, out, *kernel.backward(grad, q, k, v, out, lse, mask)]
    return [x.double() for x in results], [expected_lse, *dense_attention(q, k, v, grad, seen_by(mask))]


@pytest.mark.parametrize("kernel", [CpuFlash(), Matmuls(), Matmuls(most_scores=20000)], ids=["cpu", "plain", "bands"])
@pytest.mark.parametrize("mask", MASKS)
def test_a_kernel_equals_dense_attention(kernel, mask):
    torch.testing.assert_close(*kernel_and_dense(kernel, MASKS[mask]), atol=1e-5, rtol=1e-5)


def assert_shapes_fit(kernel, mask, device="meta", head_size=16, value_size=None):
    queries, keys = mask.cu_seqlens_q[-1], mask.cu_seqlens_k[-1]
    q = torch.empty(queries, 6, head_size, dtype=torch.bfloat16, device=device)
    k, v = q.new_empty(keys, 2, 2, head_size).unbind(1)
    if value_size:  # Latent attention has these.
        k, v = q.new_empty(keys, 6, head_size), q.new_empty(keys, 6, 2 * value_size).split(value_size, dim=2)[1]
    out, lse = kernel.forward(q, k, v, mask)
    assert (out.shape, lse.shape, lse.dtype) == ((queries, 6, v.shape[2]), (6, queries), torch.float32)
    assert [x.shape for x in kernel.backward(torch.empty_like(out), q, k, v, out, lse, mask)] == [
        q.shape,
        k.shape,
        v.shape,
    ]


@pytest.mark.parametrize("kernel", [CudaFlash(), cudnn.Cudnn(shortest=7)], ids=["torch", "cudnn"])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_the_cuda_kernels_calls_fit_torchs_operators(kernel, mask):
    """On meta tensors, so this holds signatures and shapes, not numbers."""
    assert_shapes_fit(kernel, mask)


@pytest.fixture
def cudnn_shapes(monkeypatch):
    """torch's CPU operators, which are dense too, in the place of cuDNN's. This tests our cutting and padding."""
    shapes = []

    def forward(q, k, v, bias, with_lse, dropout, causal):
        shapes.append((q.shape[2], k.shape[2]))
        out, lse = torch_private.cpu_flash_forward(q, k, v, dropout, causal)
        return out, lse[..., None]

    def backward(*arguments):
        *tensors, lse = arguments[:6]
        assert lse.is_contiguous() and all(x.transpose(1, 2).is_contiguous() for x in tensors)
        return torch_private.cpu_flash_backward(*tensors, lse[..., 0], *arguments[-2:])

    monkeypatch.setattr(torch_private, "cudnn_forward", forward)
    monkeypatch.setattr(torch_private, "cudnn_backward", backward)
    return shapes


@settings(max_examples=25)
@given(cuts=st.sets(st.integers(1, 279), max_size=4), ring=st.integers(1, 2), window=st.none() | st.integers(1, 200))
def test_cudnns_share_and_the_rest_make_up_any_ring_block(cudnn_shapes, cuts, ring, window):
    kernel, cu_seqlens = cudnn.Cudnn(CpuFlash(), shortest=33), [0, *sorted(cuts), 280]
    for block in (block for blocks in RingPlan(cu_seqlens, window, ring, 0).blocks for block in blocks):
        torch.testing.assert_close(*kernel_and_dense(kernel, block.mask), atol=1e-5, rtol=1e-5)


def test_the_self_test_reaches_cudnn_with_and_without_a_causal_mask(cudnn_shapes):
    kernel = cudnn.Cudnn(CpuFlash(), shortest=512, least_scores=cudnn.LEAST_SCORES)
    assert self_test_attention(kernel, Needs(torch.device("cpu"), torch.float32, 8)) is None
    assert cudnn_shapes == [(576, 576), (576, 512), (576, 576)]


def test_with_fewer_heads_cudnn_takes_only_longer_documents(cudnn_shapes):
    kernel, cu_seqlens = cudnn.Cudnn(CpuFlash(), shortest=8, least_scores=64**2), (0, 16, 48, 112)
    for heads, expected in (1, [64]), (4, [32, 64]):
        cudnn_shapes.clear()
        kernel.forward(*torch.ones(3, 112, heads, 8), Mask(cu_seqlens, cu_seqlens, causal=True, window_left=None))
        assert [queries for queries, _ in cudnn_shapes] == expected


def test_cudnn_meets_few_shapes_and_little_padding():
    lengths = range(cudnn.Cudnn().shortest, 131072 + 1)
    assert len(set(map(cudnn._padded, lengths))) == 97
    assert all(1 <= cudnn._padded(length) / length <= 1.0625 for length in lengths)


def pretend_gpu(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91500)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    return torch.device("cuda")


@pytest.mark.parametrize(
    "capability, needs, order",
    [
        ((9, 0), {}, "flash3 flash4 cudnn flash2 torch"),
        ((9, 0), {"deterministic": True}, "flash3 flash4 flash2 torch"),
        ((9, 0), {"deterministic": True, "head_size": 256}, "flash4 flash2 torch"),
        ((9, 0), {"head_size": 100}, ""),
        ((9, 0), {"dtype": torch.float32}, ""),
        ((10, 0), {}, "flash4 cudnn flash2 torch"),
        ((10, 0), {"head_size": 192}, "flash2 torch"),
        ((10, 0), {"head_size": 192, "value_size": 128}, "flash4 flash2 torch"),
        ((12, 0), {"deterministic": True}, "flash2 torch"),
        ((8, 0), {}, "flash2 torch cudnn flash3"),
        ((7, 5), {}, ""),
    ],
)
def test_auto_takes_the_fastest_that_can(monkeypatch, capability, needs, order):
    needs = Needs(pretend_gpu(monkeypatch, capability), torch.bfloat16, 128)._replace(**needs)
    for kernel in KERNELS:
        monkeypatch.setattr(type(kernel), "missing", lambda _: None)
    assert [kernel.key for kernel in candidates("auto", needs)] == [*order.split(), "matmuls"]


def test_each_word_of_the_config_is_a_kernel_and_a_cpu_gets_its_own():
    words = typing.get_args(KernelsConfig.model_fields["attention"].annotation)
    assert sorted(words) == sorted(["auto", *(kernel.key for kernel in KERNELS)])
    assert isinstance(choose_kernel("auto", Needs(torch.device("cpu"), torch.bfloat16, 64)), CpuFlash)


def test_a_missing_or_unfit_kernel_is_passed_over_or_refused(monkeypatch, tmp_path):
    needs = Needs(pretend_gpu(monkeypatch, (9, 0)), torch.bfloat16, 128)

    def refused(key, **changes):
        with pytest.raises(Refusal, match=f"kernels.attention={key} .* kernels.attention=auto") as caught:
            choose_kernel(key, needs._replace(**changes))
        return str(caught.value)

    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", None)
    monkeypatch.setattr(Flash4, "module", "absent")
    monkeypatch.delitem(sys.modules, "flash_attn_interface", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "flash_attn_interface.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    assert choose_kernel("auto", needs).key == "cudnn"
    assert "not installed" in refused("flash2") and "pip install" in refused("flash4")
    assert "undefined symbol" in refused("flash3") and "subdirectory=hopper" in refused("flash3")
    assert "train.deterministic" in refused("cudnn", deterministic=True)
    assert "bf16" in refused("torch", dtype=torch.float32) and "not 20" in refused("torch", head_size=20)
    assert "CPU only" in refused("cpu") and "needs a GPU" in refused("torch", device=torch.device("cpu"))
    monkeypatch.setattr(torch.backends.cudnn, "version", mock.Mock(side_effect=RuntimeError("version incompatibility")))
    assert choose_kernel("auto", needs).key == "torch" and "no cuDNN 9" in refused("cudnn")
    beta = types.SimpleNamespace(_flash_attn_forward=lambda q, k, v, causal: None)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", beta)
    assert "does not take cu_seqlens_q" in refused("flash3")


def test_flash3_also_speaks_the_keywords_of_its_main_branch(monkeypatch):
    """A stand-in with the names read there. The released ones are in test_released_libraries.py."""
    calls = []

    def forward(q, k, v, k_new=None, causal=False, window_size_left=-1, window_size_right=-1, **rest):
        calls.append((causal, window_size_left, window_size_right))
        return q, q.new_empty(6, len(q), dtype=torch.float32), None, None

    def backward(dout, q, k, v, out, softmax_lse, is_causal=False, window_size_left=-1, window_size_right=-1, **rest):
        calls.append((is_causal, window_size_left, window_size_right))

    library = types.SimpleNamespace(_flash_attn_forward=forward, _flash_attn_backward=backward)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", library)
    for mask in "documents", "a window", "a window below the diagonal":
        assert_shapes_fit(Flash3(), MASKS[mask])
    assert calls[::2] == calls[1::2] == [(True, -1, -1), (True, 5, 0), (False, 40, -1)]
