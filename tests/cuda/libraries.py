"""The optional GPU libraries on the fake H100: each call is checked and noted, and gives tensors of the right shape.

These say what a step costs and how it is ordered. test_released_libraries.py tests our calls on the real libraries.
"""

import enum
import sys
from types import SimpleNamespace

import torch

from . import fla_kernels
from .device import DeviceError
from .fake_h100 import DEVICE, values_of
from .operators import attention_work, touched_bytes
from .trace import Work

_installed = []


def installed_for(kernels):
    """FlashAttention 4, as its install line gives it, flash-linear-attention, and what the config names."""
    fla_kernels.install()
    modules = {"flash_attn.cute.interface": SimpleNamespace(_flash_attn_fwd=_forward4, _flash_attn_bwd=_backward4)}
    if kernels.attention == "flash3":
        modules["flash_attn_interface"] = SimpleNamespace(
            _flash_attn_forward=_forward3, _flash_attn_backward=_backward3
        )
    if kernels.attention == "flash2":
        modules["flash_attn.flash_attn_interface"] = SimpleNamespace(
            _flash_attn_varlen_forward=_forward2, _flash_attn_varlen_backward=_backward2
        )
    if kernels.fp8 == "transformer_engine":
        modules["transformer_engine.pytorch"] = SimpleNamespace(
            Float8Quantizer=_Quantizer, Float8TensorStorage=SimpleNamespace
        )
        modules["transformer_engine.pytorch.cpp_extensions"] = SimpleNamespace(general_gemm=_general_gemm)
        modules["transformer_engine_torch"] = SimpleNamespace(DType=enum.Enum("DType", "kFloat8E4M3 kFloat8E5M2"))
    while _installed:
        del sys.modules[_installed.pop()]
    sys.modules.update(modules)
    _installed.extend(modules)


def _attend(kernel, flops, q, v, reads, writes, *, cu_seqlens_q, cu_seqlens_k, causal, window_size_left, **_):
    if not all(x.is_cuda for x in (*reads, cu_seqlens_q, cu_seqlens_k)):
        raise DeviceError(f"{kernel} got a tensor on the CPU")
    bounds = values_of(cu_seqlens_q), values_of(cu_seqlens_k)
    work = attention_work(kernel, flops, q, v, [*reads, *writes], bounds, causal, window_size_left)
    DEVICE.launch(kernel, work, [*reads, cu_seqlens_q], writes)
    return writes


def _forward(kernel, q, k, v, **problem):
    results = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    return _attend(kernel, 4, q, v, [q, k, v], results, **problem)


def _backward(kernel, grad, q, k, v, out, lse, *gradients, **problem):
    if not lse.is_contiguous():
        raise DeviceError(f"{kernel} got a log-sum-exp that is not contiguous")
    gradients = gradients or [x.new_empty(x.shape) for x in (q, k, v)]
    return _attend(kernel, 8, q, v, [grad, q, k, v, out, lse], gradients, **problem)


# Ithaca looks for these keywords in each release.


def _forward4(*qkv, max_seqlen_q, window_size_left, **problem):
    return _forward("flash4", *qkv, window_size_left=window_size_left, **problem)


def _backward4(q, k, v, out, grad, lse, *, max_seqlen_q, window_size_left, **problem):
    return _backward("flash4", grad, q, k, v, out, lse, window_size_left=window_size_left, **problem)


def _forward3(*, cu_seqlens_q, **given):
    return _forward("flash3", given.pop("q"), given.pop("k"), given.pop("v"), cu_seqlens_q=cu_seqlens_q, **given)


def _backward3(*, cu_seqlens_q, **given):
    tensors = [given.pop(name) for name in ("dout", "q", "k", "v", "out", "softmax_lse", "dq", "dk", "dv")]
    return _backward("flash3", *tensors, cu_seqlens_q=cu_seqlens_q, **given)


def _forward2(*qkv, window_size_left, **problem):
    return _forward("flash2", *qkv, window_size_left=window_size_left, **problem)


def _backward2(*tensors, window_size_left, **problem):
    return _backward("flash2", *tensors, window_size_left=window_size_left, **problem)


class _Quantizer:
    """Given a scale, one kernel writes the plain layout and any transpose."""

    def __init__(self, scale, amax, fp8_dtype, *, columnwise):
        self._scale, self._columnwise = scale, columnwise

    def __call__(self, x):
        if not x.is_contiguous():
            raise DeviceError("Transformer Engine's quantizer got a tensor that is not contiguous")
        layouts = [x.new_empty(shape, dtype=torch.uint8) for shape in [x.shape, x.T.shape][: 1 + self._columnwise]]
        DEVICE.launch("transformer_engine::cast", Work(bytes=touched_bytes([x, *layouts])), [x, self._scale], layouts)
        return SimpleNamespace(_data=layouts[0], _transpose=layouts[1] if self._columnwise else None)


def _general_gemm(right, left, *, out_dtype, layout, out, accumulate, **_):
    shapes_fit = out.shape == (len(left.data), len(right.data)) and left.data.shape[1] == right.data.shape[1]
    if not (layout == "TN" and shapes_fit and all(x.is_contiguous() for x in (left.data, right.data, out))):
        raise DeviceError("Transformer Engine's matmul got operands that do not fit")
    reads = [left.data, right.data, left.fp8_scale_inv, right.fp8_scale_inv, *[out] * accumulate]
    work = Work("matmul", touched_bytes([*reads, out]), 2 * left.data.numel() * len(right.data), "fp8")
    DEVICE.launch("transformer_engine::gemm", work, reads, [out])
    return (out,)
