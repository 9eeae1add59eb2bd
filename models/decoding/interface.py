"""What a block needs of its mixer in order to generate."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ...parallel_state.collectives import all_gather, all_to_all
from ...parallel_state.manager import Group
from ..execution import Context, Execution
from ..mixers.mixing import Call
from ..parameters import LayerWeights
from ..spec import Layer, Weights
from .cache import Cache


class Decoding(ABC):
    """The ranks of sp and the ring all hold the newest tokens. Each mixes them with its own part of their caches."""

    def __init__(self, layer: Layer, weights: LayerWeights, execution: Execution) -> None:
        groups = execution.groups
        self._layer, self._for_heads, self._ops = layer, weights.for_heads, execution.ops
        self._heads = layer.mixer.heads.over_ranks(groups.tp.size)[groups.tp.rank]
        self._sp, self._ring, self._ring_mode = groups.sp, groups.ring, layer.mixer.ring_mode(execution.ring_mode)
        self._rank, self._size = groups.index("ring", "sp"), groups.layout.size("ring", "sp")

    def keep_prompt(self, call: Call, cache: Cache) -> None:  # noqa: B027
        """Fills the cache with whatever the mixer's own pass over the prompt does not leave there."""

    @abstractmethod
    def __call__(self, x: Tensor, weights: Weights, context: Context, caches: Sequence[Cache]) -> Tensor:
        """Returns the mixed heads. The stream has a new token for each cache, and then padding."""

    def _from_all(self, x: Tensor) -> Tensor:
        """Stacks `x` over sp and the ring. It uses training's collectives, since NCCL needs memory for any other."""
        x = _sent_to_all(x[None], self._sp)
        return _sent_to_all(x, self._ring) if self._ring_mode == "p2p" else all_gather(x, self._ring).wait()


def _sent_to_all(x: Tensor, group: Group) -> Tensor:
    sizes = [len(x)] * group.size
    return all_to_all(torch.cat([x] * group.size), sizes, sizes, group).wait()
