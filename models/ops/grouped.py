"""Matmuls in which each group of rows has a matrix of its own, without autograd."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.torch_private import onednn_matmul, scaled_grouped_mm
from ..memory import MOST_GROUPS
from .compiling import compiled_if, on_any_rows
from .fp8 import E4M3, LEAST_AMAX, Operand
from .libraries import capability
from .main_grad import add_product
from .transfers import copy_to

ALIGNMENT = 8  # The grouped kernel needs both widths to be multiples of it.
CPU_ROWS, MOST_CPU_ROWS = 64, 1024
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class Groups:
    """Consecutive groups of rows, whose sizes the host knows. A group may be empty."""

    def __init__(self, sizes: Sequence[int], device: torch.device, plays_gpu: bool = False) -> None:
        self._sizes, self.rows = list(sizes), sum(sizes)
        # Elsewhere torch would loop over the groups too, but read their sizes back from the device first.
        self._is_grouped = capability(device)[0] in (9, 10) if device.type == "cuda" else plays_gpu
        # It is copied now, since in the backward pass it would queue behind offloaded activations that come back.
        self._ends = torch.tensor([*accumulate(sizes)], dtype=torch.int32, device="cpu")
        self._ends = copy_to(device, self._ends) if self._is_grouped else self._ends

    def multiply(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Maps [rows, in] and [groups, in, out] to [rows, out]."""
        if self._has_kernel(x, matrices.shape[2]):
            return F.grouped_mm(x, matrices, offs=self._ends)
        y = x.new_empty(len(x), matrices.shape[2])
        for rows, matrix, out in zip(x.split(self._sizes), matrices, y.split(self._sizes), strict=True):
            if x.is_cpu:
                _multiply_on_cpu(rows.float(), matrix.float(), out)
            else:
                torch.mm(rows, matrix, out=out)
        return y

    def multiply_fp8(self, x: Tensor, matrices: Operand, backend: str) -> Tensor:
        """Does the same with `matrices` of [groups, out, in] that `cast_matrices` gave. Each row has its own scale."""
        if not len(x):
            return x.new_empty(0, matrices.data.shape[1])
        if backend == "emulated":
            wide = (each.data.float() * each.scale[..., None] for each in (Operand(*_cast_rows(x)), matrices))
            return self.multiply(next(wide), next(wide).mT).to(x.dtype)
        data, scale = on_any_rows(_cast_rows, x, compile=True)
        y = scaled_grouped_mm(data, matrices.data.mT, scale, matrices.scale, self._ends, out_dtype=torch.bfloat16)
        return y.to(x.dtype)

    def add_gradient(self, total: Tensor, first: bool, grad: Tensor, x: Tensor) -> None:
        """Adds each group's grad.T @ x to `total`, which is [groups, out, in]. The `first` term overwrites it."""
        if self._has_kernel(x, grad.shape[1]):
            term = F.grouped_mm(grad.T, x, offs=self._ends)
            for group in (group for group, size in enumerate(self._sizes) if not size):
                term[group].zero_()  # On some GPUs the kernel leaves it unwritten.
            (total.copy_ if first else total.add_)(term)
            return
        for part, grads, rows in zip(total, grad.split(self._sizes), x.split(self._sizes), strict=True):
            if first and (x.is_cpu or not len(rows)):
                part.zero_()
            if x.is_cpu:
                for span, matmul in _cpu_blocks(rows):
                    part += matmul(grads[span].float().T, rows[span].float())
            elif len(rows):
                add_product(part, first, grads.T, rows)

    def add_sums(self, total: Tensor, first: bool, x: Tensor, factors: Tensor | None) -> None:
        """Does the same for a bias of [groups, out]: it sums each group's rows of `x`, times any `factors`."""
        columns = x.new_ones(len(x), ALIGNMENT)  # The grouped kernel takes nothing narrower.
        sums = total.new_empty(len(total), ALIGNMENT, total.shape[1])
        self.add_gradient(sums, True, columns if factors is None else columns.mul_(factors[:, None]), x)
        (total.copy_ if first else total.add_)(sums[:, 0])

    def _has_kernel(self, x: Tensor, outputs: int) -> bool:
        is_aligned = x.shape[1] % ALIGNMENT == outputs % ALIGNMENT == 0
        return (
            self._is_grouped
            and is_aligned
            and x.dtype == torch.bfloat16
            and len(x) > 0
            and len(self._sizes) <= MOST_GROUPS
        )


def _multiply_on_cpu(x: Tensor, matrix: Tensor, out: Tensor) -> None:
    for span, matmul in _cpu_blocks(x):
        out[span] = matmul(x[span], matrix)


def _cpu_blocks(x: Tensor) -> Iterator[tuple[slice, Callable[[Tensor, Tensor], Tensor]]]:
    """Yields runs of rows, each with its fp32 matmul.

    oneDNN builds and keeps a kernel for each number of rows, which would soon take a gigabyte. So it gets only a few
    sizes, and the rest goes to MKL. That rules out bf16, for which torch always calls oneDNN.
    """
    most = len(x) - len(x) % CPU_ROWS if _HAS_ONEDNN and type(x) is Tensor else 0
    for start in range(0, most, MOST_CPU_ROWS):
        yield slice(start, min(start + MOST_CPU_ROWS, most)), onednn_matmul
    if most < len(x):
        yield slice(most, None), torch.mm


def cast_matrices(matrices: Tensor) -> Operand:
    return Operand(*compiled_if(matrices.is_cuda, _cast_rows)(matrices.detach()))


def _cast_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scales are powers of two and each row's own, so a token is rounded alike whatever it travels with."""
    amax = x.abs().amax(-1, keepdim=True).float().clamp(min=LEAST_AMAX)
    scale = (amax / torch.finfo(E4M3).max).log2().ceil().exp2()
    return (x / scale).to(E4M3).contiguous(), scale[..., 0].contiguous()
