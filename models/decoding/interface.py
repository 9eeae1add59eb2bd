"""What a block needs of its mixer in order to generate."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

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
        self._holders = groups.sp, groups.ring
        self._rank, self._size = groups.index("ring", "sp"), groups.layout.size("ring", "sp")

    def keep_prompt(self, call: Call, cache: Cache) -> None:  # noqa: B027
        """Fills the cache with whatever the mixer's own pass over the prompt does not leave there."""

    @abstractmethod
    def __call__(self, x: Tensor, weights: Weights, context: Context, caches: Sequence[Cache]) -> Tensor:
        """Returns the mixed heads. The stream has a new token for each cache, and then padding."""
