"""The forward and backward passes of one step, one micro-batch after another or through a pipeline."""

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

    def run(self, batches: list[MicroBatch]) -> None:
        """The gradients are left with the sharding, and the losses on the micro-batches."""
        for batch in batches:
            self._model(None, batch).backward()


class Pipeline:
    """torch's 1F1B schedule, or its interleaved one. Only the residual stream goes through it.

    Every rank has its own copy of the micro-batches, and each stage meets them in order, so a hook hands them over.
    """

    def __init__(
        self,
        models: list[Decoder],
        groups: ProcessGroupManager,
        shape: BatchShape,
        hidden_size: int,
        dtype: torch.dtype,
    ) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

        pp = groups.pp
        # The schedule wants an input and a target to split.
        self._numbers = torch.arange(shape.micro_batches, device=groups.device)
        self._feeds: list[Iterator[MicroBatch]] = [iter(()) for _ in models]
        self._is_first, self._is_last = pp.rank == 0, pp.rank == pp.size - 1
        rows = shape.tokens // groups.layout.size("ring", "sp", "tp")
        stream = torch.empty(rows, hidden_size, dtype=dtype, device="meta", requires_grad=True)
        objective = torch.empty((), device="meta", requires_grad=True)
        stages = []
        for i, model in enumerate(models):
            model.register_forward_pre_hook(partial(self._feed, i))
            stage = PipelineStage(
                model,
                stage_index=i * pp.size + pp.rank,
                num_stages=len(models) * pp.size,
                device=groups.device,
                input_args=self._numbers[:1] if model.embed_tokens else stream,
                output_args=objective if model.lm_head else stream,
                group=pp.process_group,
            )
            stages.append(stage)
        options: dict[str, Any] = {
            "n_microbatches": shape.micro_batches,
            "loss_fn": lambda objective, _: objective,
            "scale_grads": False,
        }
        self._schedule = (
            Schedule1F1B(stages[0], **options) if len(stages) == 1 else ScheduleInterleaved1F1B(stages, **options)
        )

    def run(self, batches: list[MicroBatch]) -> None:
        self._feeds = [iter(batches) for _ in self._feeds]
        inputs = [self._numbers] if self._is_first else []
        self._schedule.step(*inputs, target=self._numbers if self._is_last else None, return_outputs=False)

    def _feed(self, stage: int, model: Decoder, args: tuple[Any, ...]) -> tuple[Tensor, MicroBatch] | None:
        return (args[0], next(self._feeds[stage])) if len(args) == 1 else None  # Scoring brings its own micro-batch.
