"""A plugin with a block and a loss term of its own.

pip install ./examples/plugin
ithaca verify examples/plugin/conv.yaml parallel.tp=2 parallel.sp=2 memory.mode=smallest --nproc 4
"""

from dataclasses import dataclass

from einops import rearrange
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ithaca.models import Architecture, Init, Layer, LossTerm, Mixer, Ops, Param, Tokens, Weights, column, register, row


@dataclass(frozen=True, kw_only=True)
class GatedConvolution(Mixer):
    """Each channel is a weighted sum of its last few values, times a gate."""

    name: str = "conv"
    taps: int

    def params(self, hidden_size: int) -> dict[str, Param]:
        width = self.num_heads * self.head_dim
        return (
            column("gate_proj", hidden_size, width, heads="query")
            | column("value_proj", hidden_size, width, heads="query")
            | {"taps": Param((width, self.taps), Init(std=self.taps**-0.5), tp_dim=0, heads="query")}
            | row("out_proj", width, hidden_size, heads="query")
        )

    def flops(self, length: int) -> int:
        return 6 * length * self.num_heads * self.head_dim * self.taps

    def project(self, x: Tensor, weights: Weights, ops: Ops) -> list[Tensor]:
        projected = ops.column(x, weights["gate_proj"], weights["value_proj"])
        return [y.unflatten(1, (-1, self.head_dim)) for y in projected]

    def mix(self, inputs: list[Tensor], weights: Weights, positions: Tensor) -> Tensor:
        gate, values = inputs
        taps = rearrange(weights["taps"], "(head width) back -> back head width", width=self.head_dim)
        # A token looks back no further than the start of its document.
        terms = (tap * values.roll(back, 0) * (positions >= back)[:, None, None] for back, tap in enumerate(taps))
        return gate * sum(terms)

    def output(self, mixed: Tensor, weights: Weights, ops: Ops) -> Tensor:
        return ops.row(mixed.flatten(1), weights["out_proj"])


@register("conv_hybrid")
class ConvHybrid(Architecture):
    """A Llama in which most layers have the convolution in place of attention."""

    conv_taps: PositiveInt = 4
    attention_every: PositiveInt = 2

    def layer(self, index: int) -> Layer:
        convolution = GatedConvolution(num_heads=self.num_attention_heads, head_dim=self.head_size, taps=self.conv_taps)
        mixer = convolution if (index + 1) % self.attention_every else self.attention(index)
        return Layer(mixer=mixer, ffn=self.mlp(), norm=self.norm)


@register("focal")
class Focal(LossTerm):
    """More weight for the tokens that the model finds hard."""

    weight: PositiveFloat = 0.5
    gamma: PositiveInt = 2

    def by_token(self, tokens: Tokens) -> Tensor:
        missed = 1 - (-tokens.cross_entropy).exp()
        return self.weight * missed**self.gamma * tokens.cross_entropy
