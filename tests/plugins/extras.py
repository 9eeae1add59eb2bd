"""The kinds of plugin that the example lacks. Only ranks load it, so the tests' own registries stay as they are."""

from dataclasses import dataclass

import torch

from ithaca.engine import Optimizer, Schedule
from ithaca.models import FeedForward, LossTerm, SublayerKeys, column, register, row


@dataclass(frozen=True, kw_only=True)
class SparseMlp(FeedForward):
    """Its first loss needs a sum over features that tp splits."""

    losses: tuple = ("activity", "size")
    width: int
    penalty: float

    def params(self, hidden_size):
        return column("fc1", hidden_size, self.width) | row("fc2", self.width, hidden_size, bias=True)

    def forward(self, x, weights, ops):
        active = ops.column(x, weights["fc1"])[0].relu().square()
        y = ops.row(active, weights["fc2"])
        return [
            y,
            self.penalty * ops.own_tokens(ops.sum_over_tp(active.sum(1)) + 1).sqrt(),
            self.penalty * y.square().mean(1),
        ]


@register("sparse_mlp")
class SparseMlpKeys(SublayerKeys):
    width: int = 22
    penalty: float = 0.01

    def build(self, model):
        return SparseMlp(width=self.width, penalty=self.penalty)


@dataclass(frozen=True, kw_only=True)
class Reusing(FeedForward):
    """A compiler drops the backward pass through a sign, and merges two that are the same."""

    def params(self, hidden_size):
        return column("a", hidden_size, 16) | row("b", 16, hidden_size)

    def forward(self, x, weights, ops):
        a, b = weights["a"], weights["b"]
        uses = (x, a), (x.sign(), a), (x, a._replace(weight=a.weight.tanh()))
        y = sum(ops.column(*use)[0] for use in uses).tanh()
        return ops.row(y, b) + ops.row(y, b)


@register("reusing")
class ReusingKeys(SublayerKeys):
    def build(self, model):
        return Reusing()


@register("drift")
class Drift(LossTerm):
    def by_token(self, tokens):
        return 0.01 * tokens.hidden[:, 0].square() * (tokens.positions + tokens.targets % 3)


@register("whitened")
class Whitened(Optimizer):
    """It needs whole matrices, and has state that is sharded and state that is not."""

    momentum: float = 0.5
    on_shards: bool = False  # This is the fault of treating a shard as the whole.

    def state_shapes(self, param):
        return {"momentum": param.shape, "size": (1,)}

    def update(self, shard, step):
        momentum, size = shard.state["momentum"].lerp_(shard.grad, 1 - self.momentum), shard.state["size"]
        whole = shard.whole(momentum)
        size.lerp_((momentum if self.on_shards else whole).norm(), 1 / step.number)
        direction = whole @ whole.T @ whole / size**2 + whole if whole.dim() == 2 else whole
        shard.weight.sub_(step.lr * torch.nan_to_num(direction[shard.slices] / size))


@register("inverse_sqrt")
class InverseSqrt(Schedule):
    shift: int = 0

    def height(self, done, warmup, total):
        return ((warmup + self.shift) / (done + self.shift)) ** 0.5
