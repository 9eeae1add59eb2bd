"""Fully sharded data parallelism over dp × ring × sp: when each weight is gathered, and each gradient reduced.

A block is one unit, and so are the embedding and the head. Each unit's collectives travel beside its neighbour's work.
Weights and gradients are kept whole for the step unless the memory options say otherwise, layer by layer.
An ep rank's experts are sharded over the other ranks that have the same experts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...models.decoder import Decoder
from ...models.execution import Execution
from ...models.spec import EMBEDDING, Param
from ...parallel_state.collectives import Pending, differentiable, start_all_reduce
from ...parallel_state.errors import Refusal
from .flat_weights import FlatWeights


@dataclass
class _Unit:
    buffers: list[FlatWeights]  # Weights that learn lie apart from frozen ones, and experts from the rest.
    reshards_weights: bool
    reshards_gradients: bool
    is_block: bool
    passes_left: int = 0

    def each(self, action: Callable[[FlatWeights], None]) -> None:
        for buffer in self.buffers:
            action(buffer)


class Sharding:
    """It takes a rank's stages from the meta device, and gives them fp32 masters and frozen weights of zeros."""

    def __init__(self, stages: list[Decoder], params: dict[str, Param], layers: int, execution: Execution) -> None:
        self._params, self._layers, self._execution = params, layers, execution
        self._units: list[_Unit] = []
        self._reducing: list[tuple[Pending[Tensor], bool]] = []
        self._between_replicas: list[Pending[Tensor]] = []
        for stage in stages:
            self._shard(stage)
        self._buffers = [buffer for unit in self._units for buffer in unit.buffers]

    def shards(self, learns: bool) -> dict[str, Tensor]:
        return self._in_order({n: x for each in self._buffers if each.learns == learns for n, x in each.shards.items()})

    def gradients(self) -> dict[str, Tensor]:
        """Returns this rank's shards of the last step's gradients, in fp32."""
        by_buffer = (buffer.shards_of(buffer.grad) for buffer in self._buffers if buffer.grad is not None)
        return self._in_order({name: shard for shards in by_buffer for name, shard in shards.items()})

    @contextmanager
    def step(self, micro_batches: int) -> Iterator[None]:
        """All passes of a step run inside. The loss is already divided by its targets, so gradients are summed."""
        self.release()
        self._reducing, self._between_replicas = [], []  # A step that raised may have left some.
        for unit in self._units:
            unit.passes_left = micro_batches
            unit.each(FlatWeights.clear_gradients)
        yield
        self._finish_reducing()
        while self._between_replicas:
            self._between_replicas.pop(0).wait()
        if unused := [name for unit in self._units if unit.is_block for each in unit.buffers for name in each.unused]:
            raise Refusal(f"{min(unused)} gets no gradient. Use it in its sublayer, or take it out of `params`.")

    def release(self, frozen_too: bool = False) -> None:
        """Frees gathered weights, which a change to the shards would leave stale. Frozen ones can stay for the run."""
        for buffer in self._buffers:
            if buffer.learns or frozen_too:
                buffer.release()

    def _in_order(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensors[name] for name in self._params if name in tensors}

    def _shard(self, stage: Decoder) -> None:
        named, blocks, order = stage.named_weights(), stage.named_blocks(), []
        ends = {name: weight for name, weight in named.items() if not name.startswith(tuple(blocks))}
        first_unit, shared = len(self._units), stage.tied and stage.embed_tokens and stage.lm_head
        if stage.embed_tokens:
            order.append((stage.embed_tokens, self._unit(ends if shared else {EMBEDDING: ends.pop(EMBEDDING)})))
        for (prefix, block), layer in zip(blocks.items(), stage.layers, strict=True):
            order.append((block, self._unit({n: w for n, w in named.items() if n.startswith(prefix)}, int(layer))))
        if stage.lm_head:
            order.append((stage.lm_head, order[0][1] if shared else self._unit(ends)))
        buffers = [buffer for unit in self._units[first_unit:] for buffer in unit.buffers]
        gathered = {named[name]: new for buffer in buffers for name, new in buffer.parameters.items()}
        for module in stage.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, gathered[weight])
            for name, packed in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty_like(packed, device=self._execution.groups.device))
        units = [unit for _, unit in order]
        for place, (module, _) in enumerate(order):
            module.register_forward_pre_hook(partial(self._before_forward, units, place))
            module.register_forward_hook(partial(self._after_forward, units, place))

    def _unit(self, weights: dict[str, nn.Parameter], layer: int | None = None) -> _Unit:
        """Resharding starts from the last layer, and the tables go with that one."""
        groups, memory = self._execution.groups, self._execution.memory
        linears_first = sorted(weights, key=lambda name: self._params[name].role != "linear")
        kinds: dict[tuple[bool, bool], dict[str, nn.Parameter]] = {}
        for name in linears_first:
            kind = weights[name].requires_grad, self._params[name].expert_dim is None
            kinds.setdefault(kind, {})[name] = weights[name]
        buffers = [
            FlatWeights(kind, groups.shard if is_dense else groups.expert_shard, groups.device, self._execution.dtype)
            for (_, is_dense), kind in sorted(kinds.items(), reverse=True)
        ]
        above = 0 if layer is None else self._layers - 1 - layer
        reshards = above < memory.reshard_weights_layers, above < memory.reshard_gradients_layers
        self._units.append(_Unit(buffers, *reshards, layer is not None))
        return self._units[-1]

    def _before_forward(self, units: list[_Unit], place: int, module: nn.Module, args: tuple[Any, ...]) -> Any:
        for unit in units[place : place + 2]:
            unit.each(FlatWeights.prefetch)
        units[place].each(FlatWeights.gather)
        # Autograd runs newer nodes first, so all of this unit's are done by the time that it gets here.
        return _on_backward(args[0], partial(self._after_backward, units, place)), *args[1:]

    def _after_forward(self, units: list[_Unit], place: int, module: nn.Module, args: object, output: Any) -> Any:
        unit = units[place]
        if unit.reshards_weights and (unit is not units[-1] or place == len(units) - 1):  # A tied head is to come.
            unit.each(FlatWeights.release)
        if unit.is_block:  # The last micro-batch's final reduction has had its time, and its buffer is large.
            self._finish_reducing()
        return _on_backward(output, partial(self._before_backward, units, place))

    def _before_backward(self, units: list[_Unit], place: int) -> None:
        """A lookup's gradient needs no weights, and the head worked its gradients out in its forward pass."""
        for unit in reversed(units[max(place - 1, 0) : place + 1]):
            if unit.is_block:
                unit.each(FlatWeights.prefetch)
        if units[place].is_block:
            units[place].each(FlatWeights.gather)

    def _after_backward(self, units: list[_Unit], place: int) -> None:
        unit = units[place]
        if place and unit is units[0]:  # A tied head's gradient waits for the embedding's.
            return
        unit.passes_left -= 1
        is_last = unit.passes_left == 0
        for buffer in unit.buffers:
            if unit.reshards_weights or (is_last and buffer.learns):
                buffer.release()
            buffer.collect_gradients()
        reshards = [unit.reshards_gradients and buffer.group.size > 1 for buffer in unit.buffers]
        if due := [each for each, now in zip(unit.buffers, reshards, strict=True) if each.learns and (now or is_last)]:
            self._finish_reducing()
            self._reducing = [(buffer.reduce(), is_last) for buffer in due]

    def _finish_reducing(self) -> None:
        while self._reducing:
            reducing, is_last = self._reducing.pop(0)
            grad = reducing.wait()
            if is_last:  # Replicas meet once a step.
                self._between_replicas.append(start_all_reduce(grad, self._execution.groups.replicas))


def _on_backward(x: Any, action: Callable[[], None]) -> Any:
    """Returns `x`, such that the backward pass calls `action` once it has the gradient."""
    if not (torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad):
        return x
    return differentiable(x, Tensor.detach, lambda grad: (action(), grad)[1])
