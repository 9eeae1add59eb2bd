"""What is left to do with the gradients once they are reduced. All of it happens once a step, on fp32 shards."""

import torch
from torch import Tensor

from ...models.spec import EMBEDDING, Param
from ...parallel_state.collectives import all_reduce, all_to_all
from ...parallel_state.manager import ProcessGroupManager
from .sharding import Sharding


class Gradients:
    def __init__(self, sharding: Sharding, params: dict[str, Param], groups: ProcessGroupManager, tied: bool) -> None:
        self.shards, self._groups = sharding.gradients, groups
        self._on_every_tp_rank = [name for name in sharding.shards(learns=True) if not params[name].is_split]
        self._tied_across_stages = tied and groups.pp.size > 1

    def complete(self) -> None:
        """Sums the parts that copies of one parameter hold."""
        shards = self.shards()
        if self._groups.tp.size > 1 and self._on_every_tp_rank:
            parts = [shards[name].view(-1) for name in self._on_every_tp_rank]
            totals = all_reduce(torch.cat(parts), self._groups.tp).split([len(part) for part in parts])
            for part, total in zip(parts, totals, strict=True):
                part.copy_(total)
        if self._tied_across_stages:
            pp = self._groups.pp
            own = shards.get(EMBEDDING, torch.empty(0, device=self._groups.device)).view(-1)
            sizes = [len(own) * (rank == pp.size - 1 - pp.rank) for rank in range(pp.size)]
            own += all_to_all(own, sizes, sizes, pp).wait()

    def counted(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns those of this rank's shards that it counts, so that a sum over all ranks has every element once."""
        copies = set(self._on_every_tp_rank if self._groups.tp.rank else ())
        if self._tied_across_stages and self._groups.pp.rank:
            copies.add(EMBEDDING)
        return {} if self._groups.replicas.rank else {name: x for name, x in shards.items() if name not in copies}

    def squared_norm(self) -> Tensor:
        """Returns this rank's share, in float64."""
        # By rows first: in one fp32 sum over millions of elements, the small ones get lost.
        rows = [torch.linalg.vector_norm(shard, dim=-1).view(-1) for shard in self.counted(self.shards()).values()]
        return torch.cat([*rows, torch.zeros(1, device=self._groups.device)]).double().square().sum()
