"""How the learning rate falls. It is a function of how much is done, so that a resume has nothing to rebuild."""

import math
from abc import abstractmethod

from pydantic import Field

from ...models.settings import Registry, Settings, register


class Schedule(Settings):
    decay_share: float = Field(default=0.1, gt=0, le=1)
    """`wsd`: the share of the run, at its end, in which the rate falls."""

    @abstractmethod
    def height(self, done: int, warmup: int, total: int) -> float:
        """Returns 1 for the rate `lr` and 0 for `lr × min_lr_ratio`. It is asked for `warmup < done <= total`."""


SCHEDULES = Registry("schedule", Schedule)


@register("constant")
class Constant(Schedule):
    def height(self, done: int, warmup: int, total: int) -> float:
        return 1


@register("linear")
class LinearDecay(Schedule):
    def height(self, done: int, warmup: int, total: int) -> float:
        return 1 - (done - warmup) / (total - warmup)


@register("cosine")
class Cosine(Schedule):
    def height(self, done: int, warmup: int, total: int) -> float:
        return (1 + math.cos(math.pi * ((done - warmup) / (total - warmup)))) / 2


@register("wsd")
class WarmupStableDecay(LinearDecay):
    def height(self, done: int, warmup: int, total: int) -> float:
        start = max(warmup, total - max(1, round(self.decay_share * total)))
        return 1 if done <= start else super().height(done, start, total)
