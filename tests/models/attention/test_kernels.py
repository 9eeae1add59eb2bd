import pytest
import torch

from ithaca.models.attention.kernels import CpuFlash, CudaFlash, Matmuls, fastest_kernel
from ithaca.models.attention.masks import Mask
from tests.models.attention.dense import dense_attention, random_qkv_and_grad, seen_by

DOCUMENTS = (0, 5, 6, 20, 34, 48, 600)
MASKS = {
    "documents": Mask(DOCUMENTS, DOCUMENTS, causal=True, reach=None),
    "equal rows": Mask((0, 16, 32, 48), (0, 16, 32, 48), causal=True, reach=None),
    "a window": Mask(DOCUMENTS, DOCUMENTS, causal=True, reach=5),
    "only itself": Mask((0, 9, 20), (0, 9, 20), causal=True, reach=0),
    "below the diagonal": Mask((0, 7), (0, 19), causal=False, reach=None),
    "a window below the diagonal": Mask((0, 300), (0, 320), causal=False, reach=40),
    "more queries than keys": Mask((0, 19), (0, 7), causal=False, reach=None),
}


def kernel_and_dense(kernel, mask, **options):
    q, k, v, grad = random_qkv_and_grad(mask.query_bounds[-1], mask.key_bounds[-1], 6, 2, 16, **options)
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


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_the_cuda_kernels_calls_fit_torchs_operators(mask):
    """On meta tensors, so this holds signatures and shapes, not numbers."""
    queries, keys = mask.query_bounds[-1], mask.key_bounds[-1]
    q, k, v, grad = random_qkv_and_grad(queries, keys, 6, 2, 16, torch.bfloat16, "meta")
    out, lse = CudaFlash().forward(q, k, v, mask)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (6, queries), torch.float32)
    assert [x.shape for x in CudaFlash().backward(grad, q, k, v, out, lse, mask)] == [q.shape, k.shape, v.shape]


def test_the_device_and_dtype_pick_the_kernel():
    assert isinstance(fastest_kernel(torch.device("cpu"), torch.bfloat16, 64), CpuFlash)
    assert isinstance(fastest_kernel(torch.device("cuda"), torch.float32, 64), Matmuls)
