"""What each kind of mixer costs between its projections and its output linear."""

from ....models.mixers.gated_delta import GatedDelta
from ....models.mixers.latent import LatentAttention
from ....models.mixers.softmax import SoftmaxAttention
from ..block import BlockWork
from ..work import Work
from .cost import MixerCost
from .gated_delta import GatedDeltaCost
from .latent import LatentCost
from .softmax import PluginCost, SoftmaxCost

_COSTS = {LatentAttention: LatentCost, SoftmaxAttention: SoftmaxCost, GatedDelta: GatedDeltaCost}


def mixer_cost(work: Work, block: BlockWork) -> MixerCost:
    kind = next((_COSTS[each] for each in type(block.layer.mixer).__mro__ if each in _COSTS), PluginCost)
    return kind(work, block)
