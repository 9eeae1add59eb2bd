"""From a step's samples to this rank's micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from ..models.architecture import attended_pairs
from ..models.batch import NO_TARGET, MicroBatch
from ..parallel_state.layout import even_parts
from ..parallel_state.manager import ProcessGroupManager
from .config.schema import Config
from .data import Sample
from .fit import BatchShape


class SampleSource(Protocol):
    def __getitem__(self, i: int, /) -> Sample: ...


@dataclass(frozen=True)
class StepBatch:
    micro_batches: list[MicroBatch]
    attended_pairs: int  # (query, key) pairs in this data-parallel rank's samples, over all layers


class Batcher:
    def __init__(self, config: Config, groups: ProcessGroupManager) -> None:
        self.shape = BatchShape.of(config, groups.layout)
        self._config, self._groups = config, groups
        self._windows = [config.model.window(layer) for layer in range(config.model.num_hidden_layers)]

    def __call__(self, samples: SampleSource, first: int) -> StepBatch:
        """The step whose samples start at index `first`."""
        groups, rows = self._groups, self.shape.rows
        step = range(first, first + self._config.train.global_batch)
        own = even_parts(step, groups.layout.size("replicas", "dp"))[groups.index("replicas", "dp")]
        micro_batches, lengths = [], []
        for i in range(self.shape.micro_batches):
            tokens, targets, bounds = self._stream([samples[j] for j in own[i * rows : (i + 1) * rows]])
            lengths += [stop - start for start, stop in pairwise(bounds)]
            # Padding is documents without targets, none longer than a sample.
            bounds += [*range(bounds[-1], len(tokens), self._config.data.seq_len)[1:], len(tokens)]
            micro_batches.append(MicroBatch(tokens, targets, sorted(set(bounds)), set(self._windows), groups))
        pairs = {window: sum(attended_pairs(length, window) for length in lengths) for window in set(self._windows)}
        return StepBatch(micro_batches, sum(pairs[window] for window in self._windows))

    def _stream(self, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """The rows end to end. Targets are shifted here, before any split, so that none is lost at a rank's edge."""
        length = self._config.data.seq_len
        tokens, targets = np.zeros(self.shape.tokens, np.int64), np.full(self.shape.tokens, NO_TARGET, np.int64)
        bounds = [0]
        for row, sample in enumerate(samples):
            start = row * length
            tokens[start : start + length], targets[start : start + length] = sample.tokens[:-1], sample.tokens[1:]
            if self._config.data.document_mask:
                targets[start + sample.document_starts - 1] = NO_TARGET
                bounds += (start + sample.document_starts[sample.document_starts < length]).tolist()
            bounds.append(start + length)
        return tokens, targets, bounds
