"""Casts to FP8 and matmuls in it, by each library, without autograd.

Activations and weights are rounded to e4m3 and gradients to e5m2. Each operand is scaled by its own largest value, and
the product is scaled back at once, so ranks have nothing to agree on. Scales are powers of two: a value then rounds the
same in any shard or tile, unless it is so far below the largest that it underflows.
"""

from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.torch_private import parameters_of, scaled_mm
from .compiling import compiled_if
from .libraries import gpu_problem, import_problem, interface_problem, refusal

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LEAST_AMAX = 1e-12  # A matrix of zeros needs a scale too.
ALIGNMENT = 16  # The tensor cores need it in every dimension.
INSTALL = {
    "transformer_engine": 'pip install --no-build-isolation "transformer-engine[pytorch]"',
    "torchao": 'pip install -e ".[fp8]"',
    "emulated": 'pip install -e ".[fp8]"',
}
_ENGINE, _ENGINE_GEMM = "transformer_engine.pytorch", "transformer_engine.pytorch.cpp_extensions"


def fp8_candidates(asked: str, device: torch.device) -> list[str]:
    """Returns the back ends that `kernels.fp8` allows and that can run here, fastest first. There is at least one."""
    if asked == "off":
        return [asked]
    unfit = None if asked == "emulated" else gpu_problem(device, (8, 9))
    missing = {name: _missing(name) for name in (["transformer_engine", "torchao"] if asked == "auto" else [asked])}
    usable = [name for name, problem in missing.items() if not problem]
    if usable and not unfit:
        return usable
    absent = [] if usable else [f"for {name}, {why}" if asked == "auto" else why for name, why in missing.items()]
    install = None if usable else INSTALL[list(missing)[-1]]
    otherwise = "off, or to emulated for the rounding alone" if unfit else "off"
    raise refusal("fp8", asked, [unfit, *absent], install, otherwise)


def _missing(backend: str) -> str | None:
    if backend != "transformer_engine":
        return import_problem("torchao.float8")
    if problem := interface_problem(_ENGINE_GEMM, ["general_gemm"], ["out_dtype", "layout", "accumulate"]):
        return problem
    too_old = "workspace" in parameters_of(import_module(_ENGINE_GEMM).general_gemm)
    return "the installed version is too old: its general_gemm asks for a workspace" if too_old else None


class Operand(NamedTuple):
    """It stands for `data` × `scale`. The data is contiguous, and padded with zeros to multiples of ALIGNMENT."""

    data: Tensor
    scale: Tensor


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def scale_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the least power of two that brings a matrix into `dtype`'s range, when divided by it.

    It goes by rows first, so that the compiler can fuse that pass into the kernel that writes `x`.
    """
    if not x.numel():
        return x.new_ones((), dtype=torch.float32)
    amax = torch.linalg.vector_norm(x.detach(), torch.inf, dim=1).amax().float()
    return (amax.clamp(min=LEAST_AMAX) / torch.finfo(dtype).max).log2().ceil().exp2()


def cast(
    x: Tensor, scale: Tensor, dtype: torch.dtype, backend: str, plain: bool = True, transposed: bool = True
) -> tuple[Operand, Operand]:
    """Returns `x` and its transpose, from one pass over it. One that is not asked for has no data.

    An H100 needs both, since each operand must lie along the dimension that is summed over.
    """
    if not x.numel():
        both = x.new_empty(*map(aligned, x.shape), dtype=dtype), x.new_empty(*map(aligned, x.T.shape), dtype=dtype)
    elif backend == "transformer_engine":
        both = _cast_by_engine(_padded(x.detach()).contiguous(), scale, dtype, transposed)
    else:  # Step by step, the cast would cost more than FP8 saves.
        function = compiled_if(x.is_cuda and backend != "emulated", _cast)
        both = function(x.detach(), scale, dtype, plain, transposed)
    first, second = (
        Operand(data if asked and data is not None else x.new_empty(0, dtype=dtype), scale)
        for data, asked in zip(both, (plain, transposed), strict=True)
    )
    return first, second


def product(left: Operand, right: Operand, shape: tuple[int, int], dtype: torch.dtype, backend: str) -> Tensor:
    """Returns left @ right.T, cut to `shape`."""
    if not left.data.numel() or not right.data.numel():
        return left.data.new_zeros(shape, dtype=dtype)
    padded = left.data.new_empty(len(left.data), len(right.data), dtype=dtype)
    multiply_into(padded, left, right, backend)
    if padded.shape == shape:
        return padded
    return padded[: shape[0], : shape[1]].clone(memory_format=torch.contiguous_format)


def can_add(backend: str) -> bool:
    """Torch's scaled matmul can only overwrite its result."""
    return backend != "torchao"


def multiply_into(out: Tensor, left: Operand, right: Operand, backend: str, adds: bool = False) -> None:
    """Writes or adds left @ right.T to `out`, which is contiguous and may be fp32."""
    assert can_add(backend) or not adds
    backward = left.data.dtype == E5M2  # Only the forward pass takes the faster and coarser sums.
    if backend == "transformer_engine":
        operands, gemm = (_for_engine(right), _for_engine(left)), import_module(_ENGINE_GEMM).general_gemm
        precision = {"grad": backward, "use_split_accumulator": backward}
        gemm(*operands, out_dtype=out.dtype, layout="TN", out=out, accumulate=adds, **precision)
    elif backend == "torchao":
        scales = left.scale, right.scale
        scaled_mm(left.data, right.data.T, *scales, out_dtype=out.dtype, use_fast_accum=not backward, out=out)
    else:
        a, b = (operand.data.float() * operand.scale for operand in (left, right))
        (out.add_ if adds else out.copy_)(a @ b.T)


def _padded(x: Tensor) -> Tensor:
    rows, columns = (-size % ALIGNMENT for size in x.shape)
    return F.pad(x, (0, columns, 0, rows)) if rows or columns else x


def _cast(x: Tensor, scale: Tensor, dtype: torch.dtype, plain: bool, transposed: bool) -> tuple[Tensor | None, ...]:
    from torchao.float8.float8_utils import to_fp8_saturated

    data = to_fp8_saturated(_padded(x).float() * scale.reciprocal(), dtype)
    return data.contiguous() if plain else None, data.T.contiguous() if transposed else None


def _cast_by_engine(x: Tensor, scale: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[Tensor | None, ...]:
    """Its quantizer for delayed scaling takes a scale, and so makes one pass. It always writes the plain layout."""
    factor, unused_amax = scale.reciprocal().view(1), scale.new_empty(1)
    quantizer = import_module(_ENGINE).Float8Quantizer(factor, unused_amax, _format(dtype), columnwise=transposed)
    quantizer.internal = True  # It gives plain storage, without a tensor subclass's cost on the host.
    storage: Any = quantizer(x)
    if transposed and storage._transpose is None:  # It leaves that out on Blackwell.
        storage._create_transpose()
    return tuple(data if data is None else data.view(dtype) for data in (storage._data, storage._transpose))


def _for_engine(operand: Operand) -> Any:
    data, scale = operand
    storage = import_module(_ENGINE).Float8TensorStorage
    return storage(data=data.view(torch.uint8), fp8_scale_inv=scale.view(1), fp8_dtype=_format(data.dtype))


def _format(dtype: torch.dtype) -> Any:
    formats = import_module("transformer_engine_torch").DType
    return formats.kFloat8E5M2 if dtype == E5M2 else formats.kFloat8E4M3
