"""A layer as a rank runs it: the mixer, and then the feed-forward part."""

from torch import Tensor, nn

from .adapters import Adapters
from .execution import Context, Execution
from .experts.feeding import ExpertFeeding
from .ffn.experts import Balance, Experts
from .ffn.feeding import Feeding
from .mixers.delta_mixing import DeltaMixing
from .mixers.gated_delta import GatedDelta
from .mixers.softmax import SoftmaxAttention
from .mixers.softmax_mixing import SoftmaxMixing
from .mixers.whole_mixing import WholeMixing
from .parameters import LayerWeights
from .recompute import Recomputation
from .segment import Segment
from .spec import ModelSpec
from .tiles import Tiles

_MIXINGS = {SoftmaxAttention: SoftmaxMixing, GatedDelta: DeltaMixing}  # Any other mixer brings its own `mix`.


class Block(nn.Module):
    def __init__(
        self, spec: ModelSpec, index: int, adapters: Adapters | None, balance: Balance, execution: Execution
    ) -> None:
        super().__init__()
        self.index, layer, memory = index, spec.layers[index], execution.memory
        self.weights = LayerWeights(layer, spec.hidden_size, adapters, execution.groups, execution.dtype)
        self._tile_tokens, self._tp = memory.tile_tokens, execution.groups.tp
        self.recomputes, self._keeps_mixed = index < memory.recompute_layers, index < memory.keep_attention_layers
        head_groups = memory.head_groups if self.recomputes else execution.sp_overlap
        mixing = next((own for kind, own in _MIXINGS.items() if isinstance(layer.mixer, kind)), WholeMixing)
        self._mixing = mixing(layer, self.weights, execution, head_groups)
        has_experts = isinstance(layer.ffn, Experts)
        self._feeding = ExpertFeeding(layer, index, balance, execution) if has_experts else Feeding(layer, execution)

    def forward(self, x: Tensor, context: Context, segment: Segment) -> Tensor:
        weights, context = self.weights.local(), context._replace(layer=self.index)
        if self.recomputes:
            tiles = Tiles(len(x), self._tile_tokens, self._tp.size)
            outputs = Recomputation(self._mixing, self._feeding, context, segment, tiles, self._keeps_mixed)(x, weights)
        else:
            outputs = self._feeding(x, self._mixing(x, weights, context), weights, context)
        return self._feeding.with_losses(outputs, context.batch)
