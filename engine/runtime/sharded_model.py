"""This rank's part of a model, ready to run."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ...models.batch import MicroBatch
from ...models.decoder import Decoder, Output
from ...models.execution import Execution
from ...models.loss import Scores
from ...models.parameters import piece_of
from ...models.probe import Probe
from ...parallel_state.pieces import Piece
from ..config.schema import Config
from ..plan.pipeline import stage_layers
from .batches import Batcher, StepBatch
from .passes import report_progress
from .setup import Runtime
from .sharding import Sharding

Fill = Callable[[dict[str, Piece]], None]


def build_stage(config: Config, execution: Execution, stage: int | None = None) -> Decoder:
    """Builds a pipeline stage, or the whole model, on the meta device."""
    stages = stage_layers(config)
    return Decoder(
        config.model.spec,
        execution,
        seq_len=config.data.seq_len,
        adapters=config.lora.adapters,
        loss_terms=config.loss_terms,
        balance=config.balance,
        layers=range(config.model.num_hidden_layers) if stage is None else stages[stage],
        first=stage in (None, 0),
        last=stage in (None, len(stages) - 1),
    )


def fill_packed(model: Decoder, dtype: torch.dtype, fill: Fill) -> None:
    """Reads and quantises the 4-bit weights, one layer at a time."""
    for prefix, block in model.named_blocks().items():
        if pieces := block.weights.unpacked_pieces(dtype):
            fill({prefix + name: piece for name, piece in pieces.items()})
            block.weights.pack(pieces)
        del pieces


class ShardedModel:
    """Its weights are zeros until `ResumeSource.load_weights` has filled them."""

    def __init__(self, config: Config, runtime: Runtime, beat: Callable[[], None] = lambda: None) -> None:
        self.config, self.groups, self.dtype = config, runtime.groups, runtime.execution.dtype
        self.batcher, self.params = Batcher(config, self.groups), config.params()
        own = range(self.groups.pp.rank, len(stage_layers(config)), self.groups.pp.size)
        self.stages = [build_stage(config, runtime.execution, stage) for stage in own]
        self.sharding = Sharding(self.stages, self.params, config.model.num_hidden_layers, runtime.execution)
        self.weights, self.frozen = self.sharding.shards(learns=True), self.sharding.shards(learns=False)
        self.biases = {name: x.zero_() for stage in self.stages for name, x in stage.named_routing_biases().items()}
        for stage in self.stages:
            report_progress(stage, beat)

    def weight_pieces(self) -> dict[str, Piece]:
        """Returns this rank's shards of the weights that learn. Without adapters, routing biases are among them."""
        return self.pieces(self.weights if self.config.lora.rank else self.weights | self.biases)

    def pieces(self, tensors: Mapping[str, Tensor]) -> dict[str, Piece]:
        """Returns this rank's shards of weights, or of tensors that are laid out like them."""
        return {name: piece_of(tensor, self.params[name], self.groups) for name, tensor in tensors.items()}

    def fill_frozen(self, fill: Fill) -> None:
        self.sharding.release(frozen_too=True)
        fill(self.pieces(self.frozen | self.biases if self.config.lora.rank else self.frozen))
        for stage in self.stages:
            fill_packed(stage, self.dtype, fill)

    @torch.no_grad()
    def score(self, batch: StepBatch, probe: Probe | None = None) -> list[Scores]:
        """Runs each micro-batch forward. Only some ranks give scores, so that each token is on one rank."""
        try:
            scores = list(self.forward(batch.micro_batches, "scores", probe))
        finally:
            self.sharding.release()
        return scores if self.groups.tp.rank == 0 else []

    def forward(self, batches: list[MicroBatch], output: Output, probe: Probe | None = None) -> Iterator[Any]:
        """Yields each `output` on the pipeline's last rank. The caller turns autograd off, and releases the weights."""
        device, pp = self.groups.device, self.groups.pp
        micro_batches = [micro.to(device, micro.loss_weight, probe=probe) for micro in batches]
        # Interleaved stages make a ring of blocking sends, which moves as long as one rank has nothing to send.
        at_once = max(1, pp.size - 1)
        for first in range(0, len(micro_batches), at_once):
            for stage, micro in product(self.stages, micro_batches[first : first + at_once]):
                x = None
                if not stage.embed_tokens:
                    shape = len(micro.tokens) // self.groups.tp.size, self.config.model.hidden_size
                    x = torch.empty(shape, dtype=self.dtype, device=device)
                    dist.recv(x, group=pp.process_group, group_src=(pp.rank - 1) % pp.size)
                result = stage(x, micro, output)
                if stage.lm_head:
                    yield result
                else:
                    dist.send(cast(Tensor, result), group=pp.process_group, group_dst=(pp.rank + 1) % pp.size)
