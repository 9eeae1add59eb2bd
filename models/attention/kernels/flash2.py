"""FlashAttention 2, from the package flash-attn."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...ops.libraries import interface_problem
from ..masks import Mask
from .interface import Gradients, Kernel, Needs, fused_unfit, signed_window, varlen

MODULE = "flash_attn.flash_attn_interface"


class Flash2(Kernel):
    key, name = "flash2", "FlashAttention 2"
    install = 'pip install --no-build-isolation "flash-attn>=2.7,<3"'

    def missing(self) -> str | None:
        functions = "_flash_attn_varlen_forward", "_flash_attn_varlen_backward"
        return interface_problem(MODULE, functions, ["window_size_left"])

    def unfit(self, needs: Needs) -> str | None:
        return fused_unfit(needs, (8, 0), 256)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        out, lse, *_ = import_module(MODULE)._flash_attn_varlen_forward(q, k, v, **_problem(q, mask))
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        tensors = grad, q, k, v, out, lse.contiguous(), dq, dk, dv  # it never looks at the log-sum-exp's strides
        deterministic = torch.are_deterministic_algorithms_enabled()
        import_module(MODULE)._flash_attn_varlen_backward(*tensors, **_problem(q, mask), deterministic=deterministic)
        return dq, dk, dv


def _problem(q: Tensor, mask: Mask) -> dict[str, Any]:
    unused = {"dropout_p": 0.0, "softcap": 0.0, "alibi_slopes": None}
    return {**varlen(q, mask), **signed_window(mask), "causal": mask.causal, **unused}
