"""The experts' loads over a whole step, and what follows from them: the routing biases and the metrics."""

import numpy as np
import torch
from torch import Tensor

from ...models.batch import MicroBatch
from ...models.ffn.experts import BIAS, Balance, experts_in
from ...models.ops.transfers import copy_to
from ...models.spec import ModelSpec
from ...parallel_state.collectives import all_reduce
from ...parallel_state.layout import even_parts
from ...parallel_state.manager import ProcessGroupManager


class Balancer:
    """Loads are whole numbers summed over all ranks, so every layout and every rank has the same."""

    def __init__(
        self, spec: ModelSpec, balance: Balance, biases: dict[str, Tensor], groups: ProcessGroupManager
    ) -> None:
        self._experts, self._balance, self._biases, self._groups = experts_in(spec), balance, biases, groups
        self.losses = balance.losses if self._experts else []
        self.last_loads: dict[int, Tensor] = {}  # They are those of the last step that was not skipped.
        self._loads: dict[int, Tensor] = {}
        self._on_host: dict[int, Tensor] = {}
        self._last_on_host: dict[int, Tensor] = {}

    def count(self, micro_batches: list[MicroBatch]) -> None:
        """All ranks call it after a step's passes. The host must wait for the device before it asks for `metrics`."""
        if not self._experts:
            return
        sizes = [experts.count for experts in self._experts.values()]
        loads = torch.zeros(sum(sizes), dtype=torch.int64, device=self._groups.device)
        self._loads = dict(zip(self._experts, loads.split(sizes), strict=True))
        for layer in micro_batches[0].loads:
            self._loads[layer].copy_(torch.stack([micro.loads[layer] for micro in micro_batches]).sum(0))
        on_host = all_reduce(loads, self._groups.world).to("cpu", non_blocking=True)
        self._on_host = dict(zip(self._experts, on_host.split(sizes), strict=True))

    def metrics(self) -> dict[str, float]:
        """A layer's load is its busiest expert's over the mean. A rank's share is of a layer's picks."""
        loads = {layer: np.array(each.tolist()) for layer, each in self._on_host.items()}
        if not loads or not all(each.any() for each in loads.values()):
            return {}
        by_layer = {f"experts/load/{layer}": float(each.max() / each.mean()) for layer, each in loads.items()}
        shares = (
            each[own].sum() / each.sum()
            for each in loads.values()
            for own in even_parts(range(len(each)), self._groups.ep.size)
        )
        return {
            "experts/load": max(by_layer.values()),
            "experts/worst_rank_share": float(max(shares)),
            "experts/dead": sum(int((each == 0).sum()) for each in loads.values()),
        } | by_layer

    def update(self) -> None:
        """Moves the bias of an expert with less than the mean load up, and that of one with more down."""
        self.last_loads, self._last_on_host = self._loads, self._on_host
        for layer, loads in self._loads.items() if self._balance.bias_rate else ():
            if (bias := self._biases.get(f"model.layers.{layer}.{self._experts[layer].name}.{BIAS}")) is not None:
                bias.add_((loads.sum() - len(loads) * loads).sign(), alpha=self._balance.bias_rate)

    def state(self) -> dict[str, list[int]]:
        return {str(layer): loads.tolist() for layer, loads in self._last_on_host.items()}

    def restore(self, state: dict[str, list[int]]) -> None:
        self._last_on_host = {int(layer): torch.tensor(loads, device="cpu") for layer, loads in state.items()}
        self.last_loads = {layer: copy_to(self._groups.device, loads) for layer, loads in self._last_on_host.items()}
