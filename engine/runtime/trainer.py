"""A sharded model with its optimizer: everything that one step does on the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...models.batch import StepBalance
from ...models.ops.compiling import backward_in_this_thread
from ...models.ops.transfers import copy_to
from ...models.probe import Probe
from ...parallel_state.collectives import all_gather, all_reduce, all_reduce_max
from ...parallel_state.pieces import Piece
from ..config.schema import Config
from ..optim.sharded import ShardedOptimizer
from ..optim.state import Changes, squared_norm
from .balancer import Balancer
from .batches import StepBatch
from .gradients import Gradients
from .passes import Accumulation, Pipeline
from .qk_clip import QkClip
from .setup import Runtime
from .sharded_model import ShardedModel
from .statistics import norms, probed


@dataclass(frozen=True)
class Totals:
    """One step over all ranks. Every rank has the same figures."""

    loss: float
    terms: dict[str, float]  # These are minimised too, and have their names in the metrics.
    routing: dict[str, float]  # These tell how evenly the experts are used, under their names in the metrics.
    grad_norm: float
    targets: int
    flops: float  # Padding and recomputation are not counted.
    highest: list[float]  # It has the highest of each value that the ranks reported.
    clipped_heads: int = 0  # So many are over the limit of QK-clip.


class Trainer(ShardedModel):
    def __init__(self, config: Config, runtime: Runtime, beat: Callable[[], None] = lambda: None) -> None:
        super().__init__(config, runtime, beat)
        memory, spec = runtime.execution.memory, config.model.spec
        self.gradients = Gradients(self.sharding, self.params, self.groups, spec.tied and not config.lora.rank)
        self.optimizer = ShardedOptimizer(
            config.optimizer,
            self.weights,
            self.params,
            self.groups,
            offload=memory.offload_optimizer,
            backend=runtime.backends.adam,
            dtype=self.dtype,
            on_gpu=runtime.execution.plays_gpu,
            beat=beat,
        )
        self.set_origin(from_scratch=config.model.init == "random")
        self._probe: Probe | None = None
        self._changes: Changes | None = None
        self._terms = [*dict.fromkeys([*config.loss_terms, *(f"loss/{name}" for name in spec.losses)])]
        self.balancer = Balancer(spec, config.balance, self.biases, self.groups)
        self._passes = (
            Pipeline(self.stages, self.groups, self.batcher.shape, config.model.hidden_size, self.dtype)
            if self.groups.pp.size > 1
            else Accumulation(self.stages[0])
        )

    def set_origin(self, from_scratch: bool) -> None:
        """Tells whether this optimizer has trained the weights since they were random, over all stages."""
        config, spec, self.from_scratch = self.config, self.config.model.spec, from_scratch
        self.logit_limit = config.optimizer.logit_limit(spec, config.lora.adapters, from_scratch)
        moving = {n: x for n, x in self.weights.items() if config.optimizer.scale_and_decay(n, self.params[n])[0]}
        self._qk_clip = QkClip(spec, self.logit_limit, self.pieces(moving)) if self.logit_limit else None

    def compute_gradients(self, batch: StepBatch, report: Callable[[], Sequence[float]] = tuple) -> Totals:
        """Runs all passes of a step. But for experts' counts, the host waits once, and `report` rides along."""
        groups, device = self.groups, self.groups.device
        own = {
            "targets": sum(micro.target_count for micro in batch.micro_batches),
            "routed": sum(micro.routed_count for micro in batch.micro_batches),
        }
        on_host = {name: count * (groups.index("pp", "tp") == 0) for name, count in own.items()}
        counts = all_reduce(copy_to(device, torch.tensor([*on_host.values()])), groups.world)
        loss_weight, token_weight = 1 / counts.clamp(min=1)
        balance = StepBalance(token_weight, self.balancer.last_loads)
        self._probe = self._new_probe(by_layer=batch.by_layer) if batch.by_layer or self._qk_clip else None
        self._changes = {} if batch.by_layer else None
        micro_batches = [micro.to(device, loss_weight, balance, self._probe) for micro in batch.micro_batches]
        with backward_in_this_thread(), self.sharding.step(len(micro_batches)):
            self._passes.run(micro_batches, batch.shape)
        self.gradients.complete()

        zero = torch.zeros((), dtype=torch.float64, device=device)
        on_device = {
            name: sum((micro.sums[name] for micro in micro_batches if name in micro.sums), zero)
            for name in ("loss", *self._terms, *self.balancer.losses)
        } | {"squared_norm": self.gradients.squared_norm()}
        if self._qk_clip and self._probe:
            self._probe.largest_lse = all_reduce_max(self._probe.largest_lse, groups.world)
            on_device["clipped_heads"] = zero + (self._probe.largest_lse > self.logit_limit).sum() * (groups.rank == 0)
        on_host["flops"] = batch.flops * (groups.index("pp", "ring", "sp", "tp") == 0)
        self.balancer.count(micro_batches)
        total, highest = self._over_ranks(on_device, on_host, report())
        count, routed = max(total["targets"], 1), max(total["routed"], 1)
        return Totals(
            loss=total["loss"] / count,
            terms={name: total[name] / count for name in self._terms}
            | {name: total[name] / routed for name in self.balancer.losses},
            routing=self.balancer.metrics(),
            grad_norm=math.sqrt(total["squared_norm"]),
            targets=int(total["targets"]),
            flops=total["flops"],
            highest=highest,
            clipped_heads=int(total.get("clipped_heads", 0)),
        )

    def _over_ranks(
        self, on_device: dict[str, Tensor], on_host: dict[str, int], reported: Sequence[float]
    ) -> tuple[dict[str, float], list[float]]:
        """Returns the sums of the named values, and the highest of each reported one, in one collective."""
        from_host = torch.tensor([*map(float, on_host.values()), *reported], dtype=torch.float64)
        own = torch.cat([*(x[None] for x in on_device.values()), from_host.to(self.groups.device, non_blocking=True)])
        names = [*on_device, *on_host]
        summed, reports = (
            all_gather(own[None], self.groups.world).wait().cpu().split([len(names), len(reported)], dim=1)
        )
        return dict(zip(names, summed.sum(0).tolist(), strict=True)), reports.amax(0).tolist()

    def update(self, lr: float, grad_norm: float) -> None:
        self.optimizer.step(self.gradients.shards(), lr, grad_norm, self._changes)
        if self._qk_clip and self._probe:
            self._qk_clip(self._probe.largest_lse)
        self.balancer.update()

    def layer_statistics(self, batch: StepBatch) -> dict[str, float]:
        """All ranks call it before the update. A step that did not measure its forward passes runs them again."""
        figures = {}
        for statistic, shards in ("grad_norm", self.gradients.shards()), ("weight_norm", self.weights):
            figures |= self._norms(statistic, {name: squared_norm(shard) for name, shard in shards.items()})
        if not (probe := self._probe) or not probe.by_layer:
            self.score(batch, probe := self._new_probe(by_layer=True))
        return figures | probed(probe, self.config.model.spec, self.batcher.source_names, self.groups.world)

    def update_statistics(self) -> dict[str, float]:
        """All ranks call it after the update."""
        return {} if self._changes is None else self._norms("update_norm", self._changes)

    def _norms(self, statistic: str, squares: dict[str, Tensor]) -> dict[str, float]:
        names = [name for name, param in self.params.items() if param.has_gradient]
        return norms(statistic, self.gradients.counted(squares), names, self.groups)

    def _new_probe(self, by_layer: bool) -> Probe:
        return Probe(self.config.model.spec, self.groups.device, by_layer, len(self.batcher.source_names))

    def gradient_pieces(self) -> dict[str, Piece]:
        return self.pieces(self.gradients.shards())

    def state_pieces(self) -> dict[str, Piece]:
        """Returns what a checkpoint stores. The device may still be writing to them, to offloaded state too."""
        return {f"weights/{name}": piece for name, piece in self.weight_pieces().items()} | self.optimizer.pieces()
