"""FlashAttention 3, built from the folder hopper/ of flash-attention. It has had two sets of keywords."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ....parallel_state.torch_private import parameters_of
from ...ops.libraries import capability, interface_problem
from ..masks import Mask
from .interface import Gradients, Kernel, Needs, fused_unfit, signed_window, varlen

MODULE = "flash_attn_interface"


class Flash3(Kernel):
    key, name = "flash3", "FlashAttention 3"
    install = 'pip install --no-build-isolation "git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper"'

    def missing(self) -> str | None:
        return interface_problem(MODULE, ["_flash_attn_forward", "_flash_attn_backward"], ["cu_seqlens_q"])

    def unfit(self, needs: Needs) -> str | None:
        if capability(needs.device) >= (10, 0):
            return "it has no code for GPUs after Hopper"
        if needs.deterministic and needs.head_size > 192:
            return f"it cannot do train.deterministic=true at a head size of {needs.head_size}"
        return fused_unfit(needs, (8, 0), 256)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _call("_flash_attn_forward", mask, q=q, k=k, v=v)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        given = {"dout": grad, "q": q, "k": k, "v": v, "out": out, "softmax_lse": lse.contiguous()}
        deterministic = torch.are_deterministic_algorithms_enabled()
        _call("_flash_attn_backward", mask, **given, dq=dq, dk=dk, dv=dv, deterministic=deterministic)
        return dq, dk, dv


def _call(name: str, mask: Mask, **given: Any) -> Any:
    function = getattr(import_module(MODULE), name)
    parameters, sides = parameters_of(function), signed_window(mask)
    given |= varlen(given["q"], mask)
    given |= {"window_size": tuple(sides.values())} if "window_size" in parameters else sides
    given["is_causal" if "is_causal" in parameters else "causal"] = mask.causal
    # Older releases give their arguments for inference no default.
    unused = {key: None for key, parameter in parameters.items() if parameter.default is parameter.empty}
    return function(**unused | given)
