"""What lies between and after an expert's matmuls, in both directions. Each function takes every row by itself.

`owners` has each row's expert, and so its row of a `bias`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ffn.experts import ClampedSwiglu
from ..ops.linears import ACTIVATIONS

Activation = str | ClampedSwiglu
ACTIVATION_GRADIENTS = {
    "silu": torch.ops.aten.silu_backward,
    "gelu_pytorch_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
}


def gated(gate_up: Tensor, gates: Tensor, *owners: Tensor, activation: Activation, bias: Tensor | None) -> Tensor:
    gate, up = _halves(gate_up, owners, activation, bias)
    activated, up = _factors(gate, up, activation)
    return activated.mul_(up).mul_(gates[:, None])


def gated_backward(
    grad: Tensor, gate_up: Tensor, gates: Tensor, *owners: Tensor, activation: Activation, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result of `gated`, and the gradients of its first two tensors."""
    gate, up = _halves(gate_up, owners, activation, bias)
    activated, factor = _factors(gate, up, activation)
    product, scaled = activated * factor, (grad * gates[:, None]).to(grad.dtype)
    grad_gates = (grad * product).sum(1, dtype=torch.float32)
    if isinstance(activation, ClampedSwiglu):
        grad_gate = torch.ops.aten.silu_backward(scaled * factor, activation.alpha * gate) * (gate <= activation.limit)
        grad_up = activated.mul_(scaled).mul_(up.abs() <= activation.limit)
        grad_gate_up = torch.stack([grad_gate, grad_up], dim=2).flatten(1)
    else:
        grad_gate_up = torch.cat([ACTIVATION_GRADIENTS[activation](scaled * up, gate), activated.mul_(scaled)], dim=1)
    return product.mul_(gates[:, None]), grad_gate_up, grad_gates


def add_bias(y: Tensor, gates: Tensor, owners: Tensor, bias: Tensor) -> None:
    y.addcmul_(F.embedding(owners, bias), gates[:, None])


def bias_gradient(grad: Tensor, owners: Tensor, bias: Tensor) -> Tensor:
    """Returns what `add_bias` adds to the gradient of `gates`."""
    return F.embedding(owners, bias).mul_(grad).sum(1, dtype=torch.float32)


def _halves(
    gate_up: Tensor, owners: tuple[Tensor, ...], activation: Activation, bias: Tensor | None
) -> tuple[Tensor, ...]:
    if bias is not None:
        gate_up = F.embedding(owners[0], bias).add_(gate_up)
    return gate_up.unflatten(1, (-1, 2)).unbind(2) if isinstance(activation, ClampedSwiglu) else gate_up.chunk(2, dim=1)


def _factors(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if not isinstance(activation, ClampedSwiglu):
        return ACTIVATIONS[activation](gate), up
    gate = gate.clamp(max=activation.limit)
    return gate * (activation.alpha * gate).sigmoid(), up.clamp(-activation.limit, activation.limit) + 1
