"""A linear layer's three matmuls in FP8, without autograd.

Activations and weights are rounded to e4m3 and gradients to e5m2. Each operand is scaled by its own largest value, and
the product is scaled back at once, so nothing is stored and ranks have nothing to agree on. Scales are powers of two:
a value then rounds the same in any shard or tile, unless it is so far below the largest that it underflows.
"""

from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.torch_private import parameters_of
from .compiling import compiled
from .libraries import gpu_problem, import_problem, interface_problem, refusal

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
    if problem := interface_problem(_ENGINE_GEMM, ["general_gemm"], ["out_dtype", "layout"]):
        return problem
    too_old = "workspace" in parameters_of(import_module(_ENGINE_GEMM).general_gemm)
    return "the installed version is too old: its general_gemm asks for a workspace" if too_old else None


def forward(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """Returns x @ weight.T."""
    return _product(x, weight, "TN", backend)


def input_gradient(grad: Tensor, weight: Tensor, backend: str) -> Tensor:
    """Returns grad @ weight."""
    return _product(grad, weight, "NN", backend)


def weight_gradient(grad: Tensor, x: Tensor, backend: str) -> Tensor:
    """Returns grad.T @ x."""
    return _product(grad, x, "NT", backend)


def _product(left: Tensor, right: Tensor, layout: str, backend: str) -> Tensor:
    """`layout` is cuBLAS's: whether `right` is transposed, and then whether `left` is."""
    if backend == "off":
        return torch.mm(*_oriented(left, right, layout))
    rows, columns = left.shape[layout[1] == "T"], right.shape[layout[0] == "N"]
    if not left.numel() or not right.numel():
        return left.new_zeros(rows, columns)
    multiply = _by_engine if backend == "transformer_engine" else partial(_by_torchao, emulate=backend == "emulated")
    product = multiply(_aligned(left.detach()), _aligned(right.detach()), layout)
    if product.shape == (rows, columns):
        return product
    return product[:rows, :columns].clone(memory_format=torch.contiguous_format)


def _oriented(left: Tensor, right: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    return left.T if layout[1] == "T" else left, right.T if layout[0] == "T" else right


def _aligned(x: Tensor) -> Tensor:
    rows, columns = (-size % ALIGNMENT for size in x.shape)
    return F.pad(x, (0, columns, 0, rows)) if rows or columns else x


def _by_engine(left: Tensor, right: Tensor, layout: str) -> Tensor:
    """Returns what Transformer Engine's own Linear does under its recipe Float8CurrentScaling."""
    engine, backward = import_module(_ENGINE), layout != "TN"
    formats = import_module("transformer_engine_torch").DType

    def cast(x: Tensor, gradient: bool, columnwise: bool) -> Tensor:
        dtype = formats.kFloat8E5M2 if gradient else formats.kFloat8E4M3
        quantizer = engine.Float8CurrentScalingQuantizer(
            dtype, x.device, columnwise=columnwise, force_pow_2_scales=True
        )
        quantizer.internal = True  # It gives plain storage, without a tensor subclass's cost on the host.
        return quantizer(x.contiguous())

    operands = cast(right, False, layout[0] == "N"), cast(left, backward, layout[1] == "T")
    gemm = import_module(_ENGINE_GEMM).general_gemm
    return gemm(*operands, out_dtype=left.dtype, layout=layout, grad=backward, use_split_accumulator=backward)[0]


def _by_torchao(left: Tensor, right: Tensor, layout: str, emulate: bool) -> Tensor:
    from torchao.float8 import Float8TrainingTensor, GemmInputRole, LinearMMConfig, ScaledMMConfig

    backward = layout != "TN"
    configs = LinearMMConfig(ScaledMMConfig(emulate=emulate, use_fast_accum=not backward))
    # Step by step, the cast would cost more than FP8 saves, and a region's compiler cannot see into our operators.
    cast = compiled(_cast) if left.is_cuda and not emulate else _cast
    left, right = _oriented(left, right, layout)
    # Both operands are laid out along the dimension that is summed over. The roles only select the one config.
    a, a_scale = cast(left, torch.float8_e5m2 if backward else torch.float8_e4m3fn)
    b, b_scale = cast(right.T, torch.float8_e4m3fn)
    return torch.mm(
        Float8TrainingTensor(a, a_scale, left.dtype, configs, GemmInputRole.INPUT),
        Float8TrainingTensor(b.T, b_scale, left.dtype, configs, GemmInputRole.WEIGHT),
    )


def _cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

    scale = tensor_to_scale(x, dtype, round_scales_to_power_of_2=True)
    return to_fp8_saturated(x.float() * scale, dtype).contiguous(), scale
