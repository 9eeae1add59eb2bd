"""The routed experts of one layer as one step of autograd: the exchange, around each rank's own experts.

The backward pass sends the tokens again, beside their gradient. So a rank keeps only the first matmul's result, and
only as much of it as its capacity allows. It computes the rest again, so no skew can exhaust its memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..execution import Execution
from ..ffn.experts import Experts
from ..ops.grouped import Groups
from ..ops.linears import Linear
from ..tiles import trained
from .exchange import Work, exchange
from .local import LocalExperts, choices
from .rounds import Round


@dataclass
class Routed:
    experts: Experts
    linears: list[Linear]
    execution: Execution
    picks: Tensor
    rounds: dict[Round, Groups]
    room: int = 0  # It keeps the first matmul's result for this many picks.
    skips: bool = False  # Only gradients are wanted, so the forward pass does nothing.
    _kept: dict[Round, Tensor] = field(default_factory=dict)

    def __call__(self, stream: Tensor, x: Tensor, gates: Tensor) -> Tensor:
        """Returns the stream plus the experts' results for `x`."""
        return _Routed.apply(stream, x, gates, self, *trained(self.linears))  # pyright: ignore[reportReturnType]

    def forward(self, stream: Tensor, x: Tensor, gates: Tensor, out: Tensor) -> Tensor:
        """Does the same without autograd. `out` may be the stream."""
        local = LocalExperts(self.experts, self.linears, x, self.execution)

        def work(round: Round, arrived: list[Tensor]) -> Iterator[list[Tensor]]:
            y, gate_up = local.forward(arrived, self.rounds[round])
            if 0 < len(gate_up) <= self.room:
                self._kept[round], self.room = gate_up, self.room - len(gate_up)
            del gate_up
            yield [y]

        for tokens, results in self._exchange([x, choices(self.picks, gates)], work):
            torch.add(stream[tokens], results.pop(), out=out[tokens])
        return out

    def backward(self, grad: Tensor, x: Tensor, gates: Tensor) -> list[Tensor | None]:
        """Returns the gradients of `x` and `gates`, and what autograd gets for the trained weights."""
        local = LocalExperts(self.experts, self.linears, x, self.execution)

        def work(round: Round, arrived: list[Tensor]) -> Iterator[list[Tensor]]:
            return local.backward(arrived, self.rounds[round], self._kept.pop(round, None))

        by_round = [results for _, results in self._exchange([grad, x, choices(self.picks, gates)], work)]
        grads = by_round[0] if len(by_round) == 1 else map(torch.cat, zip(*by_round, strict=True))
        return [*grads, *map(local.grads.get, trained(self.linears))]

    def _exchange(self, tensors: list[Tensor], work: Work) -> Iterator[tuple[slice, list[Tensor]]]:
        return exchange([*self.rounds], self.picks, tensors, work, self.experts.count, self.execution.groups.ep)


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, x: Tensor, gates: Tensor, routed: Routed, *_trained: Tensor) -> Tensor:
        ctx.routed = routed
        ctx.save_for_backward(x, gates)
        return stream.detach() if routed.skips else routed.forward(stream, x, gates, torch.empty_like(stream))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        routed, ctx.routed = ctx.routed, None
        grad_x, grad_gates, *weights = routed.backward(grads[0], *ctx.saved_tensors)
        return grads[0], grad_x, grad_gates, None, *weights
