"""From a step's samples to this rank's micro-batches."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np

from ...models.batch import NO_TARGET, MicroBatch
from ...models.ffn.experts import experts_in
from ...parallel_state.layout import even_parts
from ...parallel_state.manager import ProcessGroupManager
from ..config.schema import Config
from ..data import Sample
from ..plan.fit import BatchShape
from ..plan.flops import token_flops
from ..plan.spreading import PADDING_TOKENS, balances, placement_costs
from ..storage.threads import concurrently, reading_threads

DEALT_TOGETHER = 8


class SampleSource(Protocol):
    """It may also have `lengths(i)`, the lengths of a sample's documents, if that is cheaper than the sample."""

    def __getitem__(self, i: int, /) -> Sample: ...


@dataclass(frozen=True)
class StepBatch:
    micro_batches: list[MicroBatch]
    flops: int  # It counts this data-parallel rank's samples, without padding.
    sample_indices: list[list[int]]  # Each micro-batch has a list. Its rows of padding come last, and have no index.
    shape: BatchShape
    by_layer: bool = False  # The step is to measure the statistics by layer.


class Batcher:
    def __init__(self, config: Config, groups: ProcessGroupManager, batch: int | None = None) -> None:
        """A ramp has a batcher for each `batch` size."""
        self.shape = BatchShape.of(config, groups.layout, batch)
        self._data, self._global_batch, self._groups = config.data, batch or config.train.global_batch, groups
        self._spec, self._token_flops = config.model.spec, token_flops(config.model.spec, config.lora.adapters)
        self.source_names = [*dict.fromkeys(entry.entry_name() for entry in config.data.train)]
        self._source_numbers = {name: number for number, name in enumerate(self.source_names)}
        self._routes = bool(experts_in(self._spec))
        self._costs, self._balances = placement_costs(config), balances(config)
        self._threads = reading_threads(config.data.reads_a_bucket())

    def __call__(self, samples: SampleSource, first: int, count: int | None = None) -> StepBatch:
        """Builds the step whose samples start at index `first`. It may have fewer than `train.global_batch`."""
        groups, rows, windows = self._groups, self.shape.rows, self._spec.windows
        step = range(first, first + (self._global_batch if count is None else count))
        own = self._own_samples(samples, step)
        indices = [own[i * rows : (i + 1) * rows] for i in range(self.shape.micro_batches)]
        micro_batches, lengths = [], []
        read = dict(zip(own, concurrently(samples.__getitem__, own, self._threads), strict=True))
        for in_rows in indices:
            own_samples = [read.pop(i) for i in in_rows]
            tokens, targets, cu_seqlens, attended = self._stream(own_samples)
            length, real = self._data.seq_len, [*map(sum, attended), *[0] * (rows - len(attended))]
            spans = [range(row * length, row * length + count) for row, count in enumerate(real)]
            numbers = (self._source_numbers.get(sample.source, 0) for sample in own_samples)
            sequences, sources = spans if self._routes else None, list(zip(spans, numbers, strict=False))
            micro_batches.append(
                MicroBatch(tokens, targets, cu_seqlens, windows, groups, self._costs, sequences, sources)
            )
            lengths += chain(*attended)
        return StepBatch(micro_batches, self._flops(lengths), indices, self.shape)

    def _own_samples(self, samples: SampleSource, step: range) -> list[int]:
        """Dealing reads every sample's lengths. From a bucket that takes requests, so only neighbours deal together."""
        ranks, rank = self._groups.layout.size("replicas", "dp"), self._groups.index("replicas", "dp")
        together = DEALT_TOGETHER if self._balances and self._data.reads_a_bucket() else ranks
        parts = even_parts(step, ranks)[rank // together * together :][:together]
        return self.deal(samples, range(parts[0].start, parts[-1].stop), len(parts))[rank % together]

    def deal(self, samples: SampleSource, step: range, ranks: int | None = None) -> list[list[int]]:
        """Returns each data-parallel rank's samples. All ranks work out the same answer, without talking.

        The costliest sample left goes to the rank with the least work that has a free row. So each rank runs its
        costliest first, and ranks that meet after every micro-batch wait least.
        """
        ranks, room = ranks or self._groups.layout.size("replicas", "dp"), self.shape.rows * self.shape.micro_batches
        if not (self._balances and 1 < ranks < len(step)):
            return [list(part) for part in even_parts(step, ranks)]
        lengths = getattr(samples, "lengths", lambda i: self._documents(samples[i]))
        costs = dict(zip(step, map(self._cost, concurrently(lengths, step, self._threads)), strict=True))
        dealt: list[list[int]] = [[] for _ in range(ranks)]
        loads = [(0, rank) for rank in range(ranks)]
        for i in sorted(step, key=lambda i: -costs[i]):
            load, rank = heapq.heappop(loads)
            dealt[rank].append(i)
            if len(dealt[rank]) < room:
                heapq.heappush(loads, (load + costs[i], rank))
        return dealt

    def _cost(self, lengths: np.ndarray) -> int:
        return self._spec.mixing_flops(lengths.tolist() if self._data.document_mask else [int(lengths.sum())])

    def _flops(self, lengths: Sequence[int]) -> int:
        return sum(lengths) * self._token_flops + self._spec.mixing_flops(lengths)

    def _documents(self, sample: Sample) -> np.ndarray:
        """Returns the lengths of a sample's documents, as inputs. What follows the last target is padding."""
        end = self._data.seq_len
        if sample.learned is not None:
            end = int(np.flatnonzero(sample.learned).max(initial=0))
        starts = sample.document_starts[sample.document_starts < end] if self._data.document_mask else []
        return np.diff(np.unique([0, *starts, end]))

    def _stream(self, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray, list[int], list[list[int]]]:
        """Lays the rows end to end, as tokens, targets, cu_seqlens, and the lengths of each row's real documents.

        Targets are shifted here, before any split, so that none is lost at a rank's edge.
        """
        length = self._data.seq_len
        tokens, targets = np.zeros(self.shape.tokens, np.int64), np.full(self.shape.tokens, NO_TARGET, np.int64)
        cu_seqlens, lengths = [0], []

        def pad_to(end: int) -> None:
            if cu_seqlens[-1] < end:
                cu_seqlens.extend([*range(cu_seqlens[-1], end, min(PADDING_TOKENS, length))[1:], end])

        for row, sample in enumerate(samples):
            start, documents = row * length, self._documents(sample)
            tokens[start : start + length], targets[start : start + length] = sample.tokens[:-1], sample.tokens[1:]
            if self._data.document_mask:
                targets[start + sample.document_starts - 1] = NO_TARGET
            if sample.learned is not None:
                targets[start : start + length][~sample.learned[1:]] = NO_TARGET
            pad_to(start)
            cu_seqlens += (start + np.cumsum(documents)).tolist()
            lengths.append(documents.tolist())
        pad_to(len(tokens))
        return tokens, targets, cu_seqlens, lengths
