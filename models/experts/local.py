"""One rank's experts on the tokens that have reached it, in both directions.

A pick's weight goes on the narrow side of the down projection. So its gradient needs no output, and recomputation never
repeats that matmul.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ...parallel_state.layout import even_parts
from ..execution import Execution
from ..ffn.experts import Experts
from ..ops import nf4
from ..ops.compiling import on_any_rows
from ..ops.fp8 import Operand
from ..ops.grouped import Groups, cast_matrices
from ..ops.linears import ACTIVATIONS, Linear
from ..ops.main_grad import has_main_grad, main_grad_of
from .permutation import Permutation

ACTIVATION_GRADIENTS = {
    "silu": torch.ops.aten.silu_backward,
    "gelu_pytorch_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
}


class LocalExperts:
    """It serves one pass, since it holds on to weights that it has unpacked or cast."""

    def __init__(self, experts: Experts, linears: list[Linear], x: Tensor, execution: Execution) -> None:
        ep = execution.groups.ep
        self._experts, self._own = experts, even_parts(range(experts.count), ep.size)[ep.rank]
        self._settings = {"compile": execution.compile, "activation": experts.activation}
        self.grads: dict[Tensor, Tensor] = {}  # Weights that have no `MainGrad` get their gradients here.
        self._gate_up, self._down = (
            _ExpertLinear(linear, inputs, x.dtype, execution.fp8, self.grads)
            for linear, inputs in zip(linears, (x.shape[1], experts.width), strict=True)
        )

    def forward(self, arrived: list[Tensor], groups: Groups) -> tuple[Tensor, Tensor]:
        """`arrived` has the tokens and their `choices`. It returns their results, and what `backward` can use again."""
        order, gates = self._sort(arrived.pop(), groups)
        gate_up = self._gate_up.forward(order.spread(arrived.pop()), groups)
        return order.sum(self._down.forward(on_any_rows(_gated, gate_up, gates, **self._settings), groups)), gate_up

    def backward(self, arrived: list[Tensor], groups: Groups, gate_up: Tensor | None) -> Iterator[list[Tensor]]:
        """`arrived` starts with the results' gradient. It yields those of the tokens and gates, and then goes on."""
        order, gates = self._sort(arrived.pop(), groups)
        x = arrived.pop()
        if gate_up is None:
            gate_up = self._gate_up.forward(order.spread(x), groups)
        grad = order.spread(arrived.pop())
        gated, grad_gate_up, grad_gates = on_any_rows(
            _gated_backward, self._down.backward(grad, groups), gate_up, gates, **self._settings
        )
        del gate_up
        self._down.learn(grad, gated, groups)
        del grad, gated
        yield [order.sum(self._gate_up.backward(grad_gate_up, groups)), order.to_slots(grad_gates)]
        self._gate_up.learn(grad_gate_up, order.spread(x), groups)

    def _sort(self, choices: Tensor, groups: Groups) -> tuple[Permutation, Tensor]:
        picks, gates = choices.chunk(2, dim=1)
        picks = picks.to(torch.int16)
        order = Permutation(torch.where(picks < self._own.start, self._experts.count, picks), groups.rows)
        return order, order.spread_slots(gates)


def choices(picks: Tensor, gates: Tensor) -> Tensor:
    """Packs each token's experts and their weights into one message. fp32 holds an expert's number exactly."""
    return torch.cat([picks.float(), gates], dim=1)


def _gated(gate_up: Tensor, gates: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return ACTIVATIONS[activation](gate).mul_(up).mul_(gates[:, None])


def _gated_backward(grad: Tensor, gate_up: Tensor, gates: Tensor, activation: str) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result of `_gated`, and the gradients of its two tensors."""
    gate, up = gate_up.chunk(2, dim=1)
    activated = ACTIVATIONS[activation](gate)
    product, scaled = activated * up, (grad * gates[:, None]).to(grad.dtype)
    grad_gates = (grad * product).sum(1, dtype=torch.float32)
    grad_gate_up = torch.cat([ACTIVATION_GRADIENTS[activation](scaled * up, gate), activated.mul_(scaled)], dim=1)
    return product.mul_(gates[:, None]), grad_gate_up, grad_gates


class _ExpertLinear:
    """A stack of linears, with any adapters. In FP8, the weight's gradient stays in the run's dtype."""

    def __init__(self, linear: Linear, inputs: int, dtype: torch.dtype, fp8: str, grads: dict[Tensor, Tensor]) -> None:
        self._linear, self._inputs, self._grads = linear, inputs, grads
        self._dtype, self._fp8 = dtype, fp8

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        a, b, is_plain = self._linear.adapter_a, self._linear.adapter_b, self._fp8 == "off"
        y = groups.multiply(x, self._weight.mT) if is_plain else groups.multiply_fp8(x, self._cast, self._fp8)
        return y if a is None or b is None else y.add_(groups.multiply(groups.multiply(x, a.mT), b.mT))

    def backward(self, grad: Tensor, groups: Groups) -> Tensor:
        a, b, is_plain = self._linear.adapter_a, self._linear.adapter_b, self._fp8 == "off"
        y = groups.multiply(grad, self._weight) if is_plain else groups.multiply_fp8(grad, self._transposed, self._fp8)
        return y if a is None or b is None else y.add_(groups.multiply(groups.multiply(grad, b), a))

    def learn(self, grad: Tensor, x: Tensor, groups: Groups) -> None:
        """Adds to the gradient of each matrix that learns."""
        weight, a, b = self._linear.weight, self._linear.adapter_a, self._linear.adapter_b
        if weight.requires_grad:
            groups.add_gradient(*self._total(weight), grad, x)
        if a is not None and b is not None:
            groups.add_gradient(*self._total(a), groups.multiply(grad, b), x)
            groups.add_gradient(*self._total(b), grad, groups.multiply(x, a.mT))

    def _total(self, weight: Tensor) -> tuple[Tensor, bool]:
        if has_main_grad(weight):
            return main_grad_of(weight).claim(weight)
        if first := weight not in self._grads:
            self._grads[weight] = torch.empty_like(weight, dtype=torch.float32)
        return self._grads[weight], first

    @cached_property
    def _weight(self) -> Tensor:
        weight = self._linear.weight
        return nf4.dequantize(weight, self._inputs, self._dtype).contiguous() if weight.dtype == torch.uint8 else weight

    @cached_property
    def _cast(self) -> Operand:
        return cast_matrices(self._weight)

    @cached_property
    def _transposed(self) -> Operand:
        return cast_matrices(self._weight.mT)
