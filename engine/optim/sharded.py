"""Runs any optimizer on a rank's shards, and holds its state."""

from functools import partial

import torch
from torch import Tensor

from ...models.parameters import groups_of, piece_of
from ...models.spec import Param, Shape
from ...parallel_state.collectives import all_reduce
from ...parallel_state.manager import ProcessGroupManager
from ...parallel_state.pieces import Piece
from .interface import Optimizer, Shard, Step


class ShardedOptimizer:
    def __init__(
        self,
        optimizer: Optimizer,
        weights: dict[str, Tensor],
        params: dict[str, Param],
        groups: ProcessGroupManager,
        offload: bool = False,
        backend: str = "torch",
    ) -> None:
        self._optimizer, self._weights, self._params, self._groups = optimizer, weights, params, groups
        self._offload, self._backend, self.updates = offload, backend, 0
        self._shapes = {name: optimizer.state_shapes(params[name]) for name in weights}
        self._slices = {name: piece_of(weight, params[name], groups).slices for name, weight in weights.items()}
        self.state = {
            name: {key: self._zeros(name, shape) for key, shape in shapes.items()}
            for name, shapes in self._shapes.items()
        }

    @torch.no_grad()
    def step(self, grads: dict[str, Tensor], lr: float, grad_norm: float) -> None:
        limit, self.updates = self._optimizer.clip_grad, self.updates + 1
        step = Step(self.updates, lr, max(1, (grad_norm + 1e-6) / limit) if limit else 1, self._backend)
        if not self._offload:
            shards = [self._shard(name, grad, self.state[name]) for name, grad in grads.items()]
            return self._optimizer.update_all(shards, step)
        for name, grad in grads.items():  # Offloaded state visits the device one weight at a time.
            visiting = {key: x.to(grad.device, non_blocking=True, copy=True) for key, x in self.state[name].items()}
            self._optimizer.update_all([self._shard(name, grad, visiting)], step)
            for key, stored in self.state[name].items():
                stored.copy_(visiting.pop(key), non_blocking=True)

    def pieces(self) -> dict[str, Piece]:
        """Returns the state under its names in a checkpoint."""
        pieces = {}
        for name, state in self.state.items():
            for key, x in state.items():
                is_sharded = self._shapes[name][key] == (param := self._params[name]).shape
                pieces[f"{key}/{name}"] = piece_of(x, param, self._groups) if is_sharded else Piece.whole(x)
        return pieces

    def _shard(self, name: str, grad: Tensor, state: dict[str, Tensor]) -> Shard:
        param, weight = self._params[name], self._weights[name]
        return Shard(name, param, weight, grad, state, self._slices[name], partial(self._sum, param))

    def _sum(self, param: Param, x: Tensor) -> Tensor:
        split, shard = groups_of(param, self._groups)
        total = all_reduce(x.clone(memory_format=torch.contiguous_format), shard)
        return all_reduce(total, split) if param.is_split else total

    @torch.no_grad()
    def _zeros(self, name: str, shape: Shape) -> Tensor:
        shard = self._weights[name]
        shape = shard.shape if shape == self._params[name].shape else shape
        return torch.zeros(shape, pin_memory=shard.is_cuda) if self._offload else shard.new_zeros(shape)
