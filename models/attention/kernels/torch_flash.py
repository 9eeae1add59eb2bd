"""The FlashAttention 2 that comes with torch."""

import torch
from torch import Tensor

from ....parallel_state import torch_private
from ...ops.libraries import capability
from ..masks import Mask
from .interface import Gradients, Kernel, Needs, fused_unfit, signed_window


class CudaFlash(Kernel):
    key, name = "torch", "torch's variable-length flash attention"

    def missing(self) -> str | None:
        return None if torch.backends.cuda.is_flash_attention_available() else "this torch was built without it"

    def unfit(self, needs: Needs) -> str | None:
        little_shared_memory = capability(needs.device) in [(8, 6), (8, 9), (12, 0), (12, 1)]
        return fused_unfit(needs, (8, 0), 192 if little_shared_memory else 256)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        problem = (*mask.cu_seqlens_on(q.device), *mask.longest, 0.0, mask.causal)
        out, lse, *_ = torch_private.cuda_flash_forward(q, k, v, *problem, False, **signed_window(mask))
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        problem = (*mask.cu_seqlens_on(q.device), *mask.longest, 0.0, mask.causal)
        no_dropout = q.new_zeros(2, dtype=torch.uint64), q.new_empty(0)
        tensors = grad, q, k, v, out, lse.contiguous()
        return torch_private.cuda_flash_backward(*tensors, *problem, *no_dropout, **signed_window(mask))
