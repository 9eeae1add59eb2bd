"""FlashAttention 4, from the package flash-attn-4. It compiles each kind of mask when it first meets it."""

from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ...ops.libraries import capability, interface_problem
from ..masks import Mask
from .interface import Gradients, Kernel, Needs, fused_unfit, varlen, window

MODULE = "flash_attn.cute.interface"


class Flash4(Kernel):
    key, name = "flash4", "FlashAttention 4"
    install = 'pip install -e ".[flash4]"'

    def missing(self) -> str | None:
        try:
            metadata.version("flash-attn-4")  # flash-attn 2 has an early draft under the same module's name
        except metadata.PackageNotFoundError:
            return "it is not installed"
        problem = interface_problem(
            MODULE, ["_flash_attn_fwd", "_flash_attn_bwd"], ["max_seqlen_q", "window_size_left"]
        )
        # Of the two packages, only flash-attn 2 has a flash_attn/__init__.py.
        if problem and (package := find_spec("flash_attn")) and package.origin:
            return f"{problem}; flash-attn 2 may hide it, so first run `pip uninstall flash-attn flash-attn-4`"
        return problem

    def unfit(self, needs: Needs) -> str | None:
        generation = capability(needs.device)[0]
        if needs.deterministic and generation == 12:
            return "it cannot do train.deterministic=true on this GPU"
        any_width = generation == 9 or (generation in (10, 11) and needs.head_size == 256)
        return fused_unfit(needs, (9, 0), 256 if any_width else 128)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        out, lse, *_ = import_module(MODULE)._flash_attn_fwd(q, k, v, **_problem(q, mask), return_lse=True)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        tensors = q, k, v, out, grad, lse.contiguous()
        deterministic = torch.are_deterministic_algorithms_enabled()
        dq, dk, dv = import_module(MODULE)._flash_attn_bwd(*tensors, **_problem(q, mask), deterministic=deterministic)
        return dq, dk, dv


def _problem(q: Tensor, mask: Mask) -> dict[str, Any]:
    left, right = window(mask)
    return {**varlen(q, mask), "causal": mask.causal, "window_size_left": left, "window_size_right": right}
