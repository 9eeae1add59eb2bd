"""Runs samples forward on any layout, and adds up their targets' scores over all ranks."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from ...models.batch import NO_TARGET, MicroBatch
from ...parallel_state.errors import Interrupted
from ..data import prefetch
from ..job.job import Job
from ..job.team import Team
from ..plan.estimate import changed
from ..runtime.batches import Batcher, SampleSource, StepBatch
from ..runtime.sharded_model import ShardedModel

MICRO_BATCHES = 4  # A batch has this many for each pipeline rank. Stop signals are checked between batches.
PROGRESS_EVERY_S = 30
_TARGETS, _LOSSES, _HITS = range(3)

Cells = Callable[[int, np.ndarray], np.ndarray | int]  # It maps a sample's index and offsets in it to flat cells.


class SampleList(SampleSource, Protocol):
    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Tally:
    """Holds an array of cells that add up targets' scores. Its properties cover all the cells together."""

    sums: np.ndarray  # The last axis has the targets, their losses, and how many of them were the likeliest token.

    def __getitem__(self, index: Any) -> "Tally":
        return Tally(self.sums[index])

    @property
    def targets(self) -> int:
        return int(self.sums[..., _TARGETS].sum())

    @property
    def loss(self) -> float:
        return float(self.sums[..., _LOSSES].sum()) / self.targets if self.targets else math.nan

    @property
    def hits(self) -> int:
        return int(self.sums[..., _HITS].sum())


class Scorer:
    """All ranks make one, and call it together."""

    def __init__(self, model: ShardedModel, job: Job, note: Callable[[str], None]) -> None:
        self._model, self._job, self._note = model, job, note

    def tally(
        self, samples: SampleList, seq_len: int, shape: tuple[int, ...], cells: Cells, document_mask: bool = False
    ) -> Tally:
        """Each target goes to the cell that `cells` names, in an array of `shape`. Every rank gets the result.

        `document_mask` keeps the documents apart even where `data.document_mask` does not.
        """
        job, sums, last_note = self._job, np.zeros((math.prod(shape), 3)), time.monotonic()
        batcher, size = self._batcher(len(samples), seq_len, document_mask)

        def prepared(first: int) -> tuple[int, StepBatch, list[tuple[np.ndarray, np.ndarray]]]:
            batch = batcher(samples, first, min(size, len(samples) - first))
            pairs = zip(batch.micro_batches, batch.sample_indices, strict=True)
            return first, batch, [_destinations(micro, indices, seq_len, cells) for micro, indices in pairs]

        with prefetch(map(prepared, range(0, len(samples), size)), 2) as batches:
            # If one rank cannot read its samples, all raise together, so that a run can still save.
            while ready := Team(job.host_group).each(lambda: next(batches, None)):
                first, batch, destinations = ready
                if self._summed(np.array([float(job.stop_requested)])):
                    raise Interrupted(f"stopped after {first:,} of {len(samples):,} samples")
                if time.monotonic() - last_note > PROGRESS_EVERY_S:
                    last_note = time.monotonic()
                    self._note(f"scored {first:,} of {len(samples):,} samples of {seq_len:,} tokens")
                with nullcontext() if first else job.long_phase("the first forward pass"):  # It may compile.
                    scores = self._model.score(batch)
                for (losses, top), (counted, where) in zip(scores, destinations, strict=False):  # Some ranks have none.
                    figures = torch.stack([torch.ones_like(losses), losses, top.float()], 1).cpu().numpy()
                    np.add.at(sums, where, figures[counted].astype(np.float64))
        return Tally(self._summed(sums).reshape(*shape, 3))

    def _batcher(self, count: int, seq_len: int, document_mask: bool) -> tuple[Batcher, int]:
        """Makes the batches as even as it can. A micro-batch has no more tokens than in training, or else one row."""
        model, layout = self._model, self._model.groups.layout
        rows = max(1, model.batcher.shape.tokens // seq_len)
        batches = math.ceil(count / (rows * MICRO_BATCHES * layout.size("pp", "replicas", "dp")))
        size = math.ceil(count / batches)
        data = {"seq_len": seq_len, "document_mask": document_mask or model.config.data.document_mask}
        config = changed(model.config, data=data, train={"global_batch": size, "micro_batch": rows})
        return Batcher(config, model.groups), size

    def _summed(self, own: np.ndarray) -> np.ndarray:
        dist.all_reduce(torch.from_numpy(own), group=self._job.host_group)
        return own


def _destinations(micro: MicroBatch, indices: list[int], seq_len: int, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of this rank's tokens have a target, and the cell of each of those."""
    counted = micro.targets.numpy() != NO_TARGET
    rows, offsets = np.divmod(micro.places[counted], seq_len)
    where = np.zeros_like(rows)
    for row, index in enumerate(indices):
        where[rows == row] = cells(index, offsets[rows == row])
    return counted, where
