"""Runs any optimizer on a rank's shards, and holds its state."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...models.parameters import groups_of, piece_of
from ...models.spec import Param, Shape
from ...parallel_state.collectives import all_reduce
from ...parallel_state.manager import ProcessGroupManager
from ...parallel_state.pieces import Piece
from .interface import Optimizer, Shard, Step
from .matrix import MatrixOptimizer
from .on_matrices import MatrixUpdates
from .state import Changes, measured, on_device, zeros

CLIP_EPS = 1e-6  # Torch's `clip_grad_norm_` adds the same to the norm.


class ShardedOptimizer:
    def __init__(
        self,
        optimizer: Optimizer,
        weights: dict[str, Tensor],
        params: dict[str, Param],
        groups: ProcessGroupManager,
        offload: bool = False,
        backend: str = "torch",
        dtype: torch.dtype = torch.float32,
        on_gpu: bool = False,
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        """`dtype` is the run's. `on_gpu` batches the matrices as for a GPU, also where a CPU rehearses one."""
        self._optimizer, self._weights, self._params, self._groups = optimizer, weights, params, groups
        self._offload, self._backend, self.dtype, self.updates = offload, backend, dtype, 0
        self._shapes = {name: optimizer.sharded_state(params[name]) for name in weights}
        self._slices = {name: piece_of(weight, params[name], groups).slices for name, weight in weights.items()}
        self._rates = {name: optimizer.scale_and_decay(name, params[name]) for name in weights}
        self._whole: dict[str, Param] = {}
        self._matrices: MatrixUpdates | None = None
        if isinstance(optimizer, MatrixOptimizer):
            self._whole = {name: params[name] for name in weights if optimizer.takes(params[name])}
            self._matrices = MatrixUpdates(optimizer, self._whole, groups, offload, on_gpu, beat)
        self.state = {
            name: {key: self._zeros(name, shape) for key, shape in shapes.items()}
            for name, shapes in self._shapes.items()
        }

    @torch.no_grad()
    def step(self, grads: dict[str, Tensor], lr: float, grad_norm: float, changes: Changes | None = None) -> None:
        limit, self.updates = self._optimizer.clip_grad, self.updates + 1
        divisor = max(1, (grad_norm + CLIP_EPS) / limit) if limit else 1
        step = Step(number=self.updates, lr=lr, grad_divisor=divisor, backend=self._backend)
        shards = {name: self._shard(name, grad) for name, grad in grads.items()}
        if self._matrices:
            self._matrices.update(shards, step, self.dtype, changes)
        by_scale: dict[float, list[Shard]] = {}
        for shard in (shard for name, shard in shards.items() if name not in self._whole):
            by_scale.setdefault(shard.lr_scale, []).append(shard)
        for scale, group in by_scale.items():
            self._update(group, step._replace(lr=lr * scale), changes)

    def pieces(self) -> dict[str, Piece]:
        """Returns the state under its names in a checkpoint."""
        pieces = self._matrices.pieces() if self._matrices else {}
        for name, state in self.state.items():
            for key, x in state.items():
                is_sharded = self._shapes[name][key] == (param := self._params[name]).shape
                pieces[f"{key}/{name}"] = piece_of(x, param, self._groups) if is_sharded else Piece.whole(x)
        return pieces

    def _update(self, shards: list[Shard], step: Step, changes: Changes | None) -> None:
        if not self._offload and changes is None:
            return self._optimizer.update_all(shards, step)
        for shard in shards:  # The device has room for a copy of one weight, or of its state.
            visit = on_device(shard.state, self._groups.device, self._offload)
            with visit as state, measured(shard.name, shard.weight, changes):
                self._optimizer.update_all([shard._replace(state=state)], step)

    def _shard(self, name: str, grad: Tensor) -> Shard:
        param, (lr_scale, decay) = self._params[name], self._rates[name]
        return Shard(
            name=name,
            param=param,
            weight=self._weights[name],
            grad=grad,
            state=self.state[name],
            slices=self._slices[name],
            sum_over_ranks=partial(self._sum, param),
            lr_scale=lr_scale,
            decay=decay,
        )

    def _sum(self, param: Param, x: Tensor) -> Tensor:
        split, shard = groups_of(param, self._groups)
        total = all_reduce(x.clone(memory_format=torch.contiguous_format), shard)
        return all_reduce(total, split) if param.is_split else total

    def _zeros(self, name: str, shape: Shape) -> Tensor:
        shard = self._weights[name]
        return zeros(shard.shape if shape == self._params[name].shape else shape, shard.device, self._offload)
