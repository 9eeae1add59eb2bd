"""The forward and backward passes of one step, one micro-batch after another or through a pipeline."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...models.batch import MicroBatch
from ...models.decoder import Decoder
from ...parallel_state.manager import ProcessGroupManager
from .batches import BatchShape


def report_progress(model: Decoder, beat: Callable[[], None]) -> None:
    """Beats after each block, both ways: at a million tokens, one micro-batch takes longer than a stall may."""

    def on_the_way_up(block: object, args: object, output: Tensor) -> None:
        beat()
        if output.requires_grad:
            output.register_hook(lambda grad: beat())

    for block in model.layers.values():
        block.register_forward_hook(on_the_way_up)


class Accumulation:
    def __init__(self, model: Decoder) -> None:
        self._model = model

    def run(self, batches: list[MicroBatch], shape: BatchShape) -> None:
        """The gradients are left with the sharding, and the losses on the micro-batches."""
        for batch in batches:
            self._model(None, batch).backward()


class Pipeline:
    """torch's 1F1B schedule, or its interleaved one. Only the residual stream goes through it.

    Every rank has its own copy of the micro-batches, and each stage meets them in order, so a hook hands them over.
    """

    def __init__(
        self, models: list[Decoder], groups: ProcessGroupManager, shape: BatchShape, hidden: int, dtype: torch.dtype
    ) -> None:
        self._models, self._groups, self._hidden, self._dtype = models, groups, hidden, dtype
        self._feeds: list[Iterator[MicroBatch]] = [iter(()) for _ in models]
        for i, model in enumerate(models):
            model.register_forward_pre_hook(partial(self._feed, i))
        self._shape, self._schedule = shape, self._schedule_for(shape)

    def run(self, batches: list[MicroBatch], shape: BatchShape) -> None:
        pp = self._groups.pp
        if shape != self._shape:
            del self._schedule
            gc.collect()  # Its stages refer to one another, and hold a receive buffer for each micro-batch.
            self._shape, self._schedule = shape, self._schedule_for(shape)
        self._feeds = [iter(batches) for _ in self._feeds]
        numbers = torch.arange(len(batches), device=self._groups.device)  # The schedule wants inputs and targets.
        inputs, target = [numbers] if pp.rank == 0 else [], numbers if pp.rank == pp.size - 1 else None
        self._schedule.step(*inputs, target=target, return_outputs=False)

    def _schedule_for(self, shape: BatchShape) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

        groups, pp = self._groups, self._groups.pp
        rows = shape.tokens // groups.layout.size("ring", "sp", "tp")
        stream = torch.empty(rows, self._hidden, dtype=self._dtype, device="meta", requires_grad=True)
        objective = torch.empty((), device="meta", requires_grad=True)
        stages: list[Any] = [
            PipelineStage(
                model,
                stage_index=i * pp.size + pp.rank,
                num_stages=len(self._models) * pp.size,
                device=groups.device,
                input_args=torch.arange(1, device=groups.device) if model.embed_tokens else stream,
                output_args=objective if model.lm_head else stream,
                group=pp.process_group,
            )
            for i, model in enumerate(self._models)
        ]
        options: dict[str, Any] = {
            "n_microbatches": shape.micro_batches,
            "loss_fn": lambda objective, _: objective,
            "scale_grads": False,
        }
        return Schedule1F1B(stages[0], **options) if len(stages) == 1 else ScheduleInterleaved1F1B(stages, **options)

    def _feed(self, stage: int, model: Decoder, args: tuple[Any, ...]) -> tuple[Tensor, MicroBatch] | None:
        return (args[0], next(self._feeds[stage])) if len(args) == 1 else None  # Scoring brings its own micro-batch.
