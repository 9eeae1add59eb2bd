"""What an optimizer is. The engine holds its state, and shards, offloads, saves and plans for it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from pydantic import Field, NonNegativeFloat

from ...models.adapters import Adapters, adapted
from ...models.settings import Registry, Settings
from ...models.spec import ModelSpec, Param, Shape
from ...parallel_state.errors import Refusal
from .groups import MOST_GROUPS, ParameterGroup, group_of, idle_groups

if TYPE_CHECKING:
    from torch import Tensor


class Shard(NamedTuple):
    """This rank's part of one weight, in fp32. It may be empty."""

    name: str
    param: Param
    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    slices: tuple[slice, ...]  # It lies here in the whole weight.
    sum_over_ranks: Callable[[Tensor], Tensor]  # All ranks that hold a part of the weight must call it.
    lr_scale: float = 1  # The rate of its `Step` includes it, unless a `MatrixOptimizer` takes the weight.
    decay: float = 0

    def whole(self, part: Tensor) -> Tensor:
        """Returns the whole of a tensor that is laid out like the weight."""
        padded = part.new_zeros(self.param.shape)
        padded[self.slices] = part
        return self.sum_over_ranks(padded)


class Step(NamedTuple):
    number: int  # It counts from 1, without the skipped steps.
    lr: float
    grad_divisor: float = 1  # Dividing the gradients by it clips them.
    backend: str = "torch"


class Optimizer(Settings):
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled from the gradient. Norms, biases and other vectors do not decay."""
    clip_grad: NonNegativeFloat | None = 1.0
    """The largest global gradient norm. 0 or null turns clipping off."""
    groups: list[ParameterGroup] = Field(default=[], max_length=MOST_GROUPS)
    """Weights with their own rate or decay: `[{match: "*embed*", lr_scale: 2, weight_decay: 0}]`."""

    @abstractmethod
    def state_shapes(self, param: Param) -> dict[str, Shape]:
        """Returns its state for one weight, which starts at zero. What has the weight's shape is sharded with it.

        Anything else is whole on each rank, and must be kept equal on all.
        """

    def sharded_state(self, param: Param) -> dict[str, Shape]:
        """Returns the state that lies with a weight's shards. A `MatrixOptimizer` has more with a matrix's owner."""
        return self.state_shapes(param)

    def update(self, shard: Shard, step: Step) -> None:
        """Changes the weight and its state in place. The gradient is clipped, and the weight has decayed."""
        raise NotImplementedError

    def model_post_init(self, context: object) -> None:
        if (type(self).update, type(self).update_all) == (Optimizer.update, Optimizer.update_all):
            raise ValueError("the optimizer needs the method `update`")

    def update_all(self, shards: list[Shard], step: Step) -> None:
        """An optimizer that fuses its work replaces this, and then clips and decays by itself."""
        for shard in shards:
            shard.grad.div_(step.grad_divisor)
            shard.weight.mul_(1 - step.lr * shard.decay)
            result: object = self.update(shard, step)
            if result is not None and result is not shard.weight:
                raise Refusal("an optimizer's `update` must change `shard.weight` in place, and not return a new one.")

    @property
    def uses_adamw(self) -> bool:
        """Tells whether `kernels.adam` has any effect."""
        return False

    def problems(self, spec: ModelSpec, adapters: Adapters | None, seq_len: int) -> Iterator[tuple[str, str]]:
        """Yields each key that cannot work with this model, and a message."""
        if self.groups:
            names = [name for name, param in adapted(spec.params, adapters).items() if param.has_gradient]
            yield from (("groups", message) for message in idle_groups(self.groups, names))

    def scale_and_decay(self, name: str, param: Param) -> tuple[float, float]:
        """Returns what multiplies a weight's rate, and its weight decay."""
        decay = 0 if param.role == "vector" else self.weight_decay
        if not (group := group_of(name, self.groups)):
            return 1, decay
        return group.lr_scale, decay if group.weight_decay is None else group.weight_decay

    def logit_limit(self, spec: ModelSpec, adapters: Adapters | None, from_scratch: bool = True) -> float:
        """Returns the limit of QK-clip, or 0 if there is none."""
        return 0


OPTIMIZERS = Registry("optimizer", Optimizer)
