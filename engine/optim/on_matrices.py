"""Runs a `MatrixOptimizer` on a rank's matrices, and holds the state of those that the rank owns."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from ...models.hf_tensors import Box
from ...models.spec import Param
from ...parallel_state.manager import Group, ProcessGroupManager
from ...parallel_state.pieces import Piece
from .dealing import holder_count
from .interface import Optimizer, Shard, Step
from .matrix import Matrices, MatrixOptimizer
from .owners import Batch, LocalPart, Owners
from .state import Changes, measured, on_device, zeros


class MatrixUpdates:
    def __init__(
        self,
        optimizer: MatrixOptimizer,
        params: dict[str, Param],
        groups: ProcessGroupManager,
        offload: bool,
        on_gpu: bool,
        beat: Callable[[], None],
    ) -> None:
        self._beat = beat
        self._optimizer, self._params, self._device, self._offload = optimizer, params, groups.device, offload
        pools: dict[tuple[Group, bool], dict[str, Param]] = {}
        for name, param in params.items():
            pools.setdefault((_group_of(param, groups), param.expert_dim is None), {})[name] = param
        self._pools = [
            Owners(own, partial(_box_of, groups, group), group, groups.replicas, optimizer, on_gpu)
            for (group, _), own in pools.items()
        ]
        # Matrices of one shape share their tensors, so that a batch's state is a slice.
        self.state = [
            {
                matrices: {
                    key: zeros((len(span) * matrices.number, *shape), groups.device, offload)
                    for key, shape in optimizer.owners_state(matrices).items()
                }
                for matrices, _, span in pool.owned
            }
            for pool in self._pools
        ]

    def update(self, shards: dict[str, Shard], step: Step, dtype: torch.dtype, changes: Changes | None) -> None:
        optimizer = self._optimizer

        def read(part: LocalPart) -> Tensor:
            shard = shards[part.name]
            grad = _view(shard.grad, part)
            own = {key: _view(x, part) for key, x in shard.state.items()}
            with on_device(own, self._device, self._offload) as state:
                return optimizer.on_shard(grad.div_(step.grad_divisor) if step.grad_divisor > 1 else grad, state)

        def work(owned: dict[Matrices, dict[str, Tensor]], batch: Batch, whole: Tensor) -> Tensor:
            self._beat()  # Choosing GaLore's directions takes minutes in a large model.
            own = {key: _rows(x, batch.among_own, batch.matrices) for key, x in owned[batch.matrices].items()}
            with on_device(own, self._device, self._offload) as state:
                return optimizer.on_whole(whole, state, step)

        def write(part: LocalPart, direction: Tensor) -> None:
            shard = shards[part.name]
            weight, lr = _view(shard.weight, part), step.lr * shard.lr_scale
            with measured(part.name, weight, changes):
                size = optimizer.step_size(Matrices.of(shard.param))
                weight.mul_(1 - lr * shard.decay).sub_(direction.view(weight.shape), alpha=lr * size)

        like = torch.empty(0, dtype=torch.float32 if optimizer.in_fp32 else dtype, device=self._device)
        for pool, owned in zip(self._pools, self.state, strict=True):
            pool.run(like, read, partial(work, owned), write)

    def pieces(self) -> dict[str, Piece]:
        """Returns the owned state under its names in a checkpoint, where it has a row for each matrix of a weight."""
        pieces = {}
        for pool, owned in zip(self._pools, self.state, strict=True):
            for matrices, weights, rest in pool.owned:
                for name, experts in weights:
                    span, rest = rest[: len(experts)], rest[len(experts) :]
                    shapes = self._optimizer.state_shapes(self._params[name])
                    for key, x in owned[matrices].items():
                        offset = (experts.start * matrices.number, 0, 0)
                        pieces[f"{key}/{name}"] = Piece(_rows(x, span, matrices), offset, shapes[key])
        return pieces


def owner_groups(optimizer: Optimizer, params: Iterable[Param], groups: ProcessGroupManager) -> list[Group]:
    """Returns the groups within which matrices go to their owners. All ranks call it together."""
    if not isinstance(optimizer, MatrixOptimizer):
        return []
    return [*dict.fromkeys(_group_of(param, groups) for param in params if optimizer.takes(param))]


def _group_of(param: Param, groups: ProcessGroupManager) -> Group:
    if holder_count(param, groups.layout) == 1:
        return Group()
    return groups.holders if param.expert_dim is None else groups.expert_shard


def _box_of(groups: ProcessGroupManager, group: Group, param: Param, rank: int) -> Box:
    """Returns what a rank of the group holds of a weight. Among the holders of a plain one, tp is the inner axis."""
    if param.expert_dim is None:
        shard, tp_rank = divmod(rank, groups.tp.size)
        return range(1), *param.spans(groups.tp.size, tp_rank, groups.shard.size, shard)
    shard = rank if group.size > 1 else groups.expert_shard.rank
    return tuple(param.spans(groups.ep.size, groups.ep.rank, groups.expert_shard.size, shard))


def _view(shard: Tensor, part: LocalPart) -> Tensor:
    return shard if shard.dim() == 2 else shard[part.experts]


def _rows(state: Tensor, experts: range, matrices: Matrices) -> Tensor:
    return state[experts.start * matrices.number : experts.stop * matrices.number]
