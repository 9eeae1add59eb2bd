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
from ..ops.linears import Linear
from ..ops.main_grad import has_main_grad, main_grad_of
from .activation import add_bias, bias_gradient, gated, gated_backward
from .permutation import Permutation


class LocalExperts:
    """It serves one pass, since it holds on to weights that it has unpacked or cast."""

    def __init__(self, experts: Experts, linears: list[Linear], x: Tensor, execution: Execution) -> None:
        ep = execution.groups.ep
        self._experts, self._own = experts, even_parts(range(experts.count), ep.size)[ep.rank]
        self.grads: dict[Tensor, Tensor] = {}  # Weights that have no `MainGrad` get their gradients here.
        self._gate_up, self._down = (
            _ExpertLinear(linear, inputs, x.dtype, execution.fp8, self.grads)
            for linear, inputs in zip(linears, (x.shape[1], experts.width), strict=True)
        )
        self._compile = execution.compile
        self._settings = {"compile": execution.compile, "activation": experts.activation, "bias": self._gate_up.bias}

    def forward(self, arrived: list[Tensor], groups: Groups) -> tuple[Tensor, Tensor]:
        """`arrived` has the tokens and their `choices`. It returns their results, and what `backward` can use again."""
        order, gates, *owners = self._sort(arrived.pop(), groups)
        gate_up = self._gate_up.forward(order.spread(arrived.pop()), groups)
        y = self._down.forward(on_any_rows(gated, gate_up, gates, *owners, **self._settings), groups)
        if owners:
            on_any_rows(add_bias, y, gates, *owners, bias=self._down.bias, compile=self._compile)
        return order.sum(y), gate_up

    def backward(self, arrived: list[Tensor], groups: Groups, gate_up: Tensor | None) -> Iterator[list[Tensor]]:
        """`arrived` starts with the results' gradient. It yields those of the tokens and gates, and then goes on."""
        order, gates, *owners = self._sort(arrived.pop(), groups)
        x = arrived.pop()
        if gate_up is None:
            gate_up = self._gate_up.forward(order.spread(x), groups)
        grad = order.spread(arrived.pop())
        weighted, grad_gate_up, grad_gates = on_any_rows(
            gated_backward, self._down.backward(grad, groups), gate_up, gates, *owners, **self._settings
        )
        del gate_up
        if owners:
            grad_gates += on_any_rows(bias_gradient, grad, *owners, bias=self._down.bias, compile=self._compile)
        self._down.learn(grad, weighted, groups, gates)
        del grad, weighted
        yield [order.sum(self._gate_up.backward(grad_gate_up, groups)), order.to_slots(grad_gates)]
        self._gate_up.learn(grad_gate_up, order.spread(x), groups)

    def _sort(self, choices: Tensor, groups: Groups) -> tuple[Permutation, Tensor, *tuple[Tensor, ...]]:
        """Returns the order of the picks and their weights. Biases also need each pick's expert among this rank's."""
        picks, gates = choices.chunk(2, dim=1)
        picks = picks.to(torch.int16)
        order = Permutation(torch.where(picks < self._own.start, self._experts.count, picks), groups.rows)
        owners = [order.spread_slots(picks).long() - self._own.start] if self._experts.linear_biases else []
        return order, order.spread_slots(gates), *owners


def choices(picks: Tensor, gates: Tensor) -> Tensor:
    """Packs each token's experts and their weights into one message. fp32 holds an expert's number exactly."""
    return torch.cat([picks.float(), gates], dim=1)


class _ExpertLinear:
    """A stack of linears, with any adapters. In FP8, the weight's gradient stays in the run's dtype."""

    def __init__(self, linear: Linear, inputs: int, dtype: torch.dtype, fp8: str, grads: dict[Tensor, Tensor]) -> None:
        self._linear, self._inputs, self._grads = linear, inputs, grads
        self._dtype, self._fp8 = dtype, fp8
        # The caller adds the bias, together with the work that follows.
        self.bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        a, b, is_plain = self._linear.adapter_a, self._linear.adapter_b, self._fp8 == "off"
        y = groups.multiply(x, self._weight.mT) if is_plain else groups.multiply_fp8(x, self._cast, self._fp8)
        return y if a is None or b is None else y.add_(groups.multiply(groups.multiply(x, a.mT), b.mT))

    def backward(self, grad: Tensor, groups: Groups) -> Tensor:
        a, b, is_plain = self._linear.adapter_a, self._linear.adapter_b, self._fp8 == "off"
        y = groups.multiply(grad, self._weight) if is_plain else groups.multiply_fp8(grad, self._transposed, self._fp8)
        return y if a is None or b is None else y.add_(groups.multiply(groups.multiply(grad, b), a))

    def learn(self, grad: Tensor, x: Tensor, groups: Groups, gates: Tensor | None = None) -> None:
        """Adds to the gradient of each weight that learns. Any `gates` have multiplied the bias."""
        if (bias := self._linear.bias) is not None and bias.requires_grad:
            groups.add_sums(*self._total(bias), grad, gates)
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
