"""A matmul whose result is fp32 whatever its operands are. A router's logits would often tie in bf16."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("ithaca::wide_matmul", mutates_args=())
def wide_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Returns x @ weight.T. The backward pass is in the operands' dtype."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    grad = grad.to(x.dtype)
    return grad @ weight, grad.T @ x if ctx.needs_input_grad[1] else None


wide_matmul.register_autograd(_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
wide_matmul.register_fake(lambda x, weight: x.new_empty(len(x), len(weight), dtype=torch.float32))
