"""The four builds of FlashAttention. They take the same problem, each under its own keywords."""

from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ....parallel_state import torch_private
from ...ops.libraries import capability, interface_problem
from ..masks import Mask
from .interface import Gradients, Kernel, Needs, fused_unfit

DEEPSEEK_WIDTHS = 192, 128  # These are the unequal widths of keys and values that the libraries are tuned for.


class CudaFlash(Kernel):
    """The FlashAttention 2 that comes with torch."""

    key, name = "torch", "torch's variable-length flash attention"

    def missing(self) -> str | None:
        return None if torch.backends.cuda.is_flash_attention_available() else "this torch was built without it"

    def unfit(self, needs: Needs) -> str | None:
        little_shared_memory = capability(needs.device) in [(8, 6), (8, 9), (12, 0), (12, 1)]
        return fused_unfit(needs, (8, 0), 192 if little_shared_memory else 256)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        problem = (*mask.cu_seqlens_on(q.device), *mask.longest, 0.0, mask.causal)
        return torch_private.cuda_flash_forward(q, k, v, *problem, False, **_window(mask))[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        problem = (*mask.cu_seqlens_on(q.device), *mask.longest, 0.0, mask.causal)
        no_dropout = q.new_zeros(2, dtype=torch.uint64), q.new_empty(0)
        tensors = grad, q, k, v, out, lse.contiguous()
        return torch_private.cuda_flash_backward(*tensors, *problem, *no_dropout, **_window(mask))


class Flash2(Kernel):
    key, name, module = "flash2", "FlashAttention 2", "flash_attn.flash_attn_interface"
    install = 'pip install --no-build-isolation "flash-attn>=2.7,<3"'

    def missing(self) -> str | None:
        functions = "_flash_attn_varlen_forward", "_flash_attn_varlen_backward"
        return interface_problem(self.module, functions, ["window_size_left"])

    def unfit(self, needs: Needs) -> str | None:
        return fused_unfit(needs, (8, 0), 256)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        return self._call("_flash_attn_varlen_forward", q, k, v, **_problem(q, mask))[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        tensors = grad, q, k, v, out, lse.contiguous(), dq, dk, dv  # It never looks at the log-sum-exp's strides.
        self._call("_flash_attn_varlen_backward", *tensors, **_problem(q, mask), **_determinism())
        return dq, dk, dv

    def _call(self, name: str, *tensors: Tensor, **given: Any) -> Any:
        function = getattr(import_module(self.module), name)
        return function(*tensors, **given, dropout_p=0.0, softcap=0.0, alibi_slopes=None)


class Flash3(Kernel):
    key, name, module = "flash3", "FlashAttention 3", "flash_attn_interface"
    install = 'pip install --no-build-isolation "git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper"'

    def missing(self) -> str | None:
        return interface_problem(self.module, ["_flash_attn_forward", "_flash_attn_backward"], ["cu_seqlens_q"])

    def unfit(self, needs: Needs) -> str | None:
        if capability(needs.device) >= (10, 0):
            return "it has no code for GPUs after Hopper"
        if needs.deterministic and needs.head_size > 192:
            return f"it cannot do train.deterministic=true at a head size of {needs.head_size}"
        return fused_unfit(needs, (8, 0), 256)

    def takes_narrow_values(self, device: torch.device, head_size: int, value_size: int) -> bool:
        return capability(device)[0] == 9 and (head_size, value_size) == DEEPSEEK_WIDTHS

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        return self._call("_flash_attn_forward", q=q, k=k, v=v, **_problem(q, mask))[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        tensors = {"dout": grad, "q": q, "k": k, "v": v, "out": out, "softmax_lse": lse.contiguous()}
        self._call("_flash_attn_backward", **tensors, dq=dq, dk=dk, dv=dv, **_problem(q, mask), **_determinism())
        return dq, dk, dv

    def _call(self, name: str, **given: Any) -> Any:
        """Its releases have had two sets of keywords, and older ones give the arguments for inference no default."""
        function = getattr(import_module(self.module), name)
        parameters = torch_private.parameters_of(function)
        if "window_size" in parameters:
            given["window_size"] = given.pop("window_size_left"), given.pop("window_size_right")
        if "is_causal" in parameters:
            given["is_causal"] = given.pop("causal")
        unused = {key: None for key, parameter in parameters.items() if parameter.default is parameter.empty}
        return function(**unused | given)


class Flash4(Kernel):
    """It compiles each kind of mask when it first meets it."""

    key, name, module = "flash4", "FlashAttention 4", "flash_attn.cute.interface"
    install = 'pip install -e ".[flash4]"'

    def missing(self) -> str | None:
        try:
            metadata.version("flash-attn-4")  # flash-attn 2 has an early draft under the same module's name.
        except metadata.PackageNotFoundError:
            return "it is not installed"
        functions = "_flash_attn_fwd", "_flash_attn_bwd"
        problem = interface_problem(self.module, functions, ["max_seqlen_q", "window_size_left"])
        # Of the two packages, only flash-attn 2 has a flash_attn/__init__.py.
        if problem and (package := find_spec("flash_attn")) and package.origin:
            return f"{problem}; flash-attn 2 may hide it, so first run `pip uninstall flash-attn flash-attn-4`"
        return problem

    def unfit(self, needs: Needs) -> str | None:
        generation = capability(needs.device)[0]
        if needs.deterministic and generation == 12:
            return "it cannot do train.deterministic=true on this GPU"
        is_special = needs.head_size == 256 or (needs.head_size, needs.value_size) == DEEPSEEK_WIDTHS
        any_width = generation == 9 or (generation in (10, 11) and is_special)
        return fused_unfit(needs, (9, 0), 256 if any_width else 128)

    def takes_narrow_values(self, device: torch.device, head_size: int, value_size: int) -> bool:
        return capability(device)[0] in (9, 10, 11) and (head_size, value_size) == DEEPSEEK_WIDTHS

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        problem = _problem(q, mask, unlimited=None)
        return import_module(self.module)._flash_attn_fwd(q, k, v, **problem, return_lse=True)[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        problem = _problem(q, mask, unlimited=None) | _determinism()
        return import_module(self.module)._flash_attn_bwd(q, k, v, out, grad, lse.contiguous(), **problem)


def _problem(q: Tensor, mask: Mask, unlimited: int | None = -1) -> dict[str, Any]:
    """Returns the keywords that the three packages share, forward and backward."""
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    lengths = dict(zip(names, (*mask.cu_seqlens_on(q.device), *mask.longest), strict=True))
    return {**lengths, **_window(mask, unlimited), "causal": mask.causal, "softmax_scale": q.shape[-1] ** -0.5}


def _window(mask: Mask, unlimited: int | None = -1) -> dict[str, int | None]:
    """Tells how far a query sees to each side. A window that hides nothing is left out."""
    if mask.window_left is None or mask.window_left >= mask.longest[1] - 1:
        return {"window_size_left": unlimited, "window_size_right": unlimited}
    return {"window_size_left": mask.window_left, "window_size_right": 0 if mask.causal else unlimited}


def _determinism() -> dict[str, bool]:
    return {"deterministic": torch.are_deterministic_algorithms_enabled()}
