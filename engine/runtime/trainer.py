"""A sharded model with its optimizer: everything that one step does on the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ...models.ops.compiling import backward_in_this_thread
from ...parallel_state.collectives import all_gather, all_reduce
from ...parallel_state.pieces import Piece
from ..config.schema import Config
from ..optim.adamw import AdamW
from .batches import StepBatch
from .gradients import Gradients
from .passes import Accumulation, Pipeline
from .setup import Runtime
from .sharded_model import ShardedModel
from .sharding import piece_of


@dataclass(frozen=True)
class Totals:
    """One step over all ranks. Every rank has the same figures."""

    loss: float
    z_loss: float
    grad_norm: float
    targets: int
    tokens: int  # without padding
    attended_pairs: int
    highest: list[float]  # of what each rank reported


class Trainer(ShardedModel):
    def __init__(self, config: Config, runtime: Runtime, beat: Callable[[], None] = lambda: None) -> None:
        super().__init__(config, runtime, beat)
        memory = runtime.execution.memory
        self.gradients = Gradients(self.weights, self.groups, config.model.tie_word_embeddings and not config.lora.rank)
        self.optimizer = AdamW(self.weights, config.optimizer, memory.offload_optimizer, runtime.backends.adam)
        self._passes = (
            Pipeline(self.stages, self.groups, self.batcher.shape, config.model.hidden_size, self.dtype)
            if self.groups.pp.size > 1
            else Accumulation(self.stages[0], memory.reshard)
        )

    def compute_gradients(self, batch: StepBatch, report: Callable[[], Sequence[float]] = tuple) -> Totals:
        """All passes of a step. The host waits for the device once, at the end; `report` rides along with that."""
        groups, device = self.groups, self.groups.device
        self.gradients.clear()
        own_targets = sum(micro.target_count for micro in batch.micro_batches) * (groups.index("pp", "tp") == 0)
        targets = all_reduce(torch.full([1], own_targets, device=device), groups.world)
        weight = 1 / targets[0].clamp(min=1)
        with backward_in_this_thread():
            sums = self._passes.run([micro.to(device, weight) for micro in batch.micro_batches])
        self.gradients.complete()

        losses = sum(sums if groups.tp.rank == 0 else [], torch.zeros(2, dtype=torch.float64, device=device))
        work = [batch.tokens, batch.attended_pairs] if groups.index("pp", "ring", "sp", "tp") == 0 else [0, 0]
        from_host = torch.tensor([own_targets, *work, *report()], dtype=torch.float64).to(device, non_blocking=True)
        own = torch.cat([losses, self.gradients.squared_norm()[None], from_host])
        by_rank = all_gather(own[None], groups.world).wait().cpu()
        entropy, squared_lse, squared_norm, count, tokens, pairs = by_rank[:, :6].sum(0).tolist()
        loss, z_loss = entropy / max(count, 1), self.config.train.z_loss * squared_lse / max(count, 1)
        highest = by_rank[:, 6:].amax(0).tolist()
        return Totals(loss, z_loss, math.sqrt(squared_norm), int(count), int(tokens), int(pairs), highest)

    def update(self, lr: float, grad_norm: float) -> None:
        self.optimizer.step(self.gradients.shards(), lr, grad_norm)

    def gradient_pieces(self) -> dict[str, Piece]:
        return {name: piece_of(self.weights[name], self.groups, grad) for name, grad in self.gradients.shards().items()}

    def state_pieces(self) -> dict[str, Piece]:
        """What a checkpoint stores. The device may still be writing to them, to offloaded moments too."""
        tensors = {"weights": self.weights, "exp_avg": self.optimizer.exp_avg, "exp_avg_sq": self.optimizer.exp_avg_sq}
        return {
            f"{kind}/{name}": piece_of(weight, self.groups, by_name[name])
            for kind, by_name in tensors.items()
            for name, weight in self.weights.items()
        }
