"""A layer as a rank runs it: the mixer, and then the feed-forward part."""

from torch import Tensor, nn

from .adapters import Adapters
from .decoding.by_head import DeltaDecoding, WholeDecoding
from .decoding.softmax import LatentDecoding, SoftmaxDecoding
from .execution import Context, Execution
from .experts.feeding import ExpertFeeding
from .ffn.experts import Balance, Experts
from .ffn.feeding import Feeding
from .mixers.delta_mixing import DeltaMixing
from .mixers.gated_delta import GatedDelta
from .mixers.latent import LatentAttention
from .mixers.mixing import Call
from .mixers.softmax import SoftmaxAttention
from .mixers.softmax_mixing import SoftmaxMixing
from .mixers.whole_mixing import WholeMixing
from .parameters import LayerWeights
from .recompute import Recomputation
from .segment import Segment
from .spec import Mixer, ModelSpec
from .tiles import Tiles

_RUNNERS = {  # A mixer takes the first row that it is an instance of.
    LatentAttention: (SoftmaxMixing, LatentDecoding),
    SoftmaxAttention: (SoftmaxMixing, SoftmaxDecoding),
    GatedDelta: (DeltaMixing, DeltaDecoding),
    Mixer: (WholeMixing, WholeDecoding),  # It brings its own `mix`.
}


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
        mixing, decoding = next(row for kind, row in _RUNNERS.items() if isinstance(layer.mixer, kind))
        self._mixing = mixing(layer, self.weights, execution, head_groups)
        self._decoding = decoding(layer, self.weights, execution)
        has_experts = isinstance(layer.ffn, Experts)
        self._feeding = ExpertFeeding(layer, index, balance, execution) if has_experts else Feeding(layer, execution)

    def forward(self, x: Tensor, context: Context, segment: Segment) -> Tensor:
        weights, context = self.weights.local(), context._replace(layer=self.index)
        batch, tiles = context.batch, Tiles(len(x), self._tile_tokens, self._tp.size)
        if batch.prompt_cache:
            self._decoding.keep_prompt(Call(x, weights, context, tiles), batch.prompt_cache)
        if batch.continued is not None:
            outputs = self._feeding(x, [self._decoding(x, weights, context, batch.continued)], weights, context)
        elif self.recomputes:
            outputs = Recomputation(self._mixing, self._feeding, context, segment, tiles, self._keeps_mixed)(x, weights)
        else:
            outputs = self._feeding(x, self._mixing(x, weights, context), weights, context)
        return self._feeding.with_losses(outputs, batch)
