"""Each adapter, through the Python layer of the library's released source. Only the compiled extension is replaced.

`make test-cuda` installs flash-attn 4 as users do, and unpacks the others' source beside it.
"""

import enum
import importlib
import multiprocessing
import os
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch

from ithaca.models.attention.kernels import Flash2, Flash3, Flash4, Needs
from ithaca.models.attention.kernels.flash import DEEPSEEK_WIDTHS
from ithaca.models.attention.masks import Mask
from ithaca.models.ops import fp8
from ithaca.models.ops.linears import Linear, Ops
from ithaca.models.self_test import self_test_attention, self_test_fp8
from ithaca.parallel_state.torch_private import fake_tensors
from tests.models.attention.test_kernels import MASKS, assert_shapes_fit

SOURCES = Path(sys.prefix, "sources")
CPU = torch.device("cpu")


def in_own_process(check, *args):
    """The libraries' module names collide, so each check gets a new interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(check, *args).result()


def flash_extension(source):
    """Attention as the arguments of the library's function ask for it, under the mask of the library's own tests."""
    sys.path.append(str(source / "hopper"))
    hidden = importlib.import_module("test_util").construct_local_mask

    def attend(given):
        q, k, v = (given[name].double() for name in "qkv")
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        left, right = given.get("window_size") or (given["window_size_left"], given["window_size_right"])
        right = 0 if given.get("causal", given.get("is_causal")) else right if right >= 0 else len(q)
        bounds = [given[f"cu_seqlens_{side}"] for side in "qk"]
        assert [(x.dtype, x.diff().max()) for x in bounds] == [(torch.int32, given[f"max_seqlen_{x}"]) for x in "qk"]
        lengths = zip(*([b - a for a, b in pairwise(side.tolist())] for side in bounds), strict=True)
        seen = torch.block_diag(*(~hidden(*both, (left, right)) for both in lengths))
        return q, k, v, (torch.einsum("qhd,khd->hqk", q, k) * given["softmax_scale"]).masked_fill(~seen, -torch.inf)

    def forward(*_):
        given = sys._getframe(1).f_locals
        _, _, v, scores = attend(given)
        out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(given["q"].dtype)
        return out, scores.logsumexp(-1).float(), torch.empty(0), torch.empty(0)

    def backward(*_):
        given = sys._getframe(1).f_locals
        (q, k, v, scores), grad, lse = attend(given), given["dout"].double(), given["softmax_lse"]
        assert lse.is_contiguous() and given["deterministic"] == torch.are_deterministic_algorithms_enabled()
        weights = (scores - lse[..., None]).exp()
        through = torch.einsum("qhd,khd->hqk", grad, v) - (grad * given["out"]).sum(-1).T[..., None]
        through *= weights * given["softmax_scale"]
        given["dq"].copy_(torch.einsum("hqk,khd->qhd", through, k))
        for name, by_query in ("dk", (through, q)), ("dv", (weights, grad)):
            given[name].copy_(torch.einsum("hqk,qhd->khd", *by_query).unflatten(1, (given["k"].shape[1], -1)).sum(2))
        return given["dq"], given["dk"], given["dv"], torch.empty(0)

    return types.SimpleNamespace(fwd=forward, varlen_fwd=forward, bwd=backward, varlen_bwd=backward)


def assert_passes_the_self_test(kernel, *functions):
    assert kernel.missing() is None
    for function in functions:
        if hasattr(function, "register_kernel"):  # an operator for CUDA alone
            function.register_kernel("cpu")(function._init_fn)
    for deterministic in False, True:
        torch.use_deterministic_algorithms(deterministic)
        assert self_test_attention(kernel, Needs(CPU, torch.bfloat16, 16, windowed=True)) is None


def check_flash2(source):
    sys.path.insert(0, str(source))
    sys.modules["flash_attn_2_cuda"] = flash_extension(source)
    library = importlib.import_module("flash_attn.flash_attn_interface")
    for mask in MASKS.values():
        assert_shapes_fit(Flash2(), mask)  # the library's own fake kernels
    assert_passes_the_self_test(Flash2(), library._flash_attn_varlen_forward, library._flash_attn_varlen_backward)
    # Its early draft of flash_attn/cute now hides the installed flash-attn 4, and must not be taken for it.
    assert "flash-attn 2 may hide it" in Flash4().missing()


def check_flash3(source):
    extension = flash_extension(source)
    sys.modules["flash_attn_3"] = sys.modules["flash_attn_3._C"] = mock.MagicMock()
    library = importlib.import_module("flash_attn_interface")
    library.flash_attn_3_cuda = library.flash_attn_3_gpu = extension
    assert_passes_the_self_test(Flash3(), library._flash_attn_forward, library._flash_attn_backward)
    with mock.patch.object(Flash3, "takes_narrow_values", return_value=True):
        assert self_test_attention(Flash3(), Needs(CPU, torch.bfloat16, 24, value_size=16)) is None


def test_flash2():
    in_own_process(check_flash2, SOURCES / "flash-attn")


def test_flash3():
    in_own_process(check_flash3, SOURCES / "flash-attn")


def documents(*bounds):
    return Mask(bounds, bounds, causal=True, window_left=None)


def check_flash4(gpu, masks, head_size, value_size=None):
    os.environ.update(FLASH_ATTENTION_ARCH=f"sm_{gpu}", CUTE_DSL_ARCH=f"sm_{gpu}a", FLASH_ATTENTION_NUM_SMS="132")
    assert Flash4().missing() is None
    assert Flash2().missing() == "it is not installed"  # although the folder flash_attn is there
    # Without a GPU there is no pinned memory to copy the bounds from.
    Mask.cu_seqlens_on = lambda mask, device: (
        [torch.empty(len(mask.cu_seqlens_k), dtype=torch.int32, device=device)] * 2
    )
    with fake_tensors():
        for mask in masks:
            assert_shapes_fit(Flash4(), mask, "cuda", head_size, value_size)
    library = importlib.import_module("flash_attn.cute.interface")
    return [len(function.compile_cache.cache) for function in (library._flash_attn_fwd, library._flash_attn_bwd)]


@pytest.mark.parametrize(
    "gpu, masks, head_size",
    [
        (90, ["a window", "below the diagonal", "a window below the diagonal"], 128),
        (90, ["documents"], 64),
        (100, ["documents"], 128),
    ],
)
def test_flash4_compiles(gpu, masks, head_size):
    """Nothing of it is replaced: on fake tensors it checks the arguments and builds the GPU's code for both passes."""
    built = in_own_process(check_flash4, gpu, [MASKS[mask] for mask in masks], head_size)
    assert built == [len(masks)] * 2


def test_flash4_compiles_for_deepseeks_widths():
    """For Blackwell, its compiler asks the driver about the GPU at these widths."""
    assert in_own_process(check_flash4, 90, [MASKS["documents"]], *DEEPSEEK_WIDTHS) == [1, 1]


def test_flash4_compiles_once_for_any_packing():
    masks = [documents(0, 8192), documents(0, 1, 3000, 8192), documents(*range(0, 8193, 256)), documents(0, 131072)]
    assert in_own_process(check_flash4, 90, masks, 128) == [1, 1]


def engine_extension(calls, writes_transposes):
    """It casts and multiplies with torch, and notes each matmul as cuBLAS gets it on an H100."""
    extension = mock.MagicMock(__all__=[])
    names = "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1 Float8UE5M3"
    extension.DType = enum.IntEnum("DType", [f"k{name}" for name in names.split()])
    backends = "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8"
    extension.NVTE_Fused_Attn_Backend = enum.IntEnum("NVTE_Fused_Attn_Backend", backends)
    for name in "CommOverlap", "CommOverlapP2P", "CommOverlapType":
        setattr(extension, name, type(name, (), {}))

    def torch_dtype(dtype):
        return {"kFloat8E4M3": fp8.E4M3, "kFloat8E5M2": fp8.E5M2}[dtype.name]

    def quantize(x, quantizer):
        assert x.is_contiguous() and not any(size % 16 for size in x.shape)
        dtype = torch_dtype(quantizer.dtype)
        if getattr(quantizer, "force_pow_2_scales", False):
            scale = (torch.finfo(dtype).max / x.float().abs().max()).log2().floor().exp2().view(1)
        else:
            scale = quantizer.scale
            assert [(each.shape, each.dtype) for each in (scale, quantizer.amax)] == [((1,), torch.float32)] * 2
        data = (x.float() * scale).to(dtype).view(torch.uint8)
        transpose = data.T.contiguous() if quantizer.columnwise_usage and writes_transposes else None
        storage = sys.modules["transformer_engine.pytorch"].Float8TensorStorage
        return storage(data=data, data_transpose=transpose, fp8_scale_inv=1 / scale, fp8_dtype=quantizer.dtype)

    def generic_gemm(a, a_transposed, b, b_transposed, out, *rest, **keywords):
        values = []
        for x, along_rows in (a, a_transposed), (b, not b_transposed):
            assert x._data.dtype == torch.uint8 and x._data.is_contiguous()
            values.append((x._data if along_rows else x._data.T).view(torch_dtype(x._fp8_dtype)).float() * x._scale_inv)
        settings = [x for x in rest if not torch.is_tensor(x)]
        calls.append([[x.tolist() for x in values], a._fp8_dtype, b._fp8_dtype, settings, keywords])
        product = values[1] @ values[0].T
        if out is None:
            return product.bfloat16(), None, None, None
        return out.copy_(product + keywords["beta"] * out if keywords["beta"] else product), None, None, None

    extension.quantize, extension.generic_gemm = quantize, generic_gemm
    extension.fp8_transpose = lambda data, dtype, out: data.T.contiguous()
    return extension


def check_transformer_engine(source, writes_transposes):
    calls = []
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # or it loads CUDA's libraries
    sys.path.insert(0, str(source))
    sys.modules["transformer_engine_torch"] = engine_extension(calls, writes_transposes)
    for unused in "transformer_engine.jax", "transformer_engine.pytorch.onnx_extensions":
        sys.modules[unused] = mock.MagicMock()
    with mock.patch.dict(sys.modules, {"transformer_engine.pytorch": None}):
        common = importlib.import_module("transformer_engine.common")
        loaded = {name: module for name, module in sys.modules.items() if module and "transformer_engine" in name}
    sys.modules.update(loaded)
    common.load_framework_extension = lambda _: None
    engine = importlib.import_module("transformer_engine.pytorch")
    engine.cpp_extensions.gemm.get_cublas_workspace = lambda *_: torch.empty(1)
    with mock.patch.object(fp8, "gpu_problem", return_value=None):
        assert fp8.fp8_candidates("auto", CPU) == ["transformer_engine", "torchao"]
    assert self_test_fp8("transformer_engine", CPU, torch.bfloat16) is None

    x, weight, grad = (torch.randn(shape).bfloat16() for shape in [(32, 48), (64, 48), (32, 64)])
    calls.clear()
    Ops(fp8="transformer_engine").row(x.requires_grad_(), Linear(weight.requires_grad_(), None)).backward(grad)
    forward, backward = (
        lambda dtype=dtype: engine.Float8CurrentScalingQuantizer(dtype, CPU, force_pow_2_scales=True)
        for dtype in (engine.DType.kFloat8E4M3, engine.DType.kFloat8E5M2)
    )
    settings = {"with_quantized_compute": True, "input_quantizer": forward(), "weight_quantizer": forward()}
    with torch.no_grad():
        engine.ops.BasicLinear._functional_forward(
            x, weight, input_requires_grad=False, weight_requires_grad=False, **settings
        )
        engine.ops.BasicLinear._functional_backward(grad, x, weight, grad_output_quantizer=backward(), **settings)
    assert len(calls) == 6 and calls[:3] == calls[3:]


@pytest.mark.parametrize("writes_transposes", [True, False], ids=["Hopper", "Blackwell"])
def test_transformer_engine_gets_the_operands_that_its_own_linear_gives(writes_transposes):
    in_own_process(check_transformer_engine, SOURCES / "transformer-engine", writes_transposes)
