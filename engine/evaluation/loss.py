"""Measures the loss by source and by position in the document."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Literal

import numpy as np

from ..data import Sample
from ..data.validation import ValidationSamples
from .scorer import Scorer, Tally


class Selection:
    """Puts the sources end to end, each cut to `limit` samples that are spread evenly over it."""

    def __init__(self, sources: Mapping[str, ValidationSamples], limit: int | Literal["all"]) -> None:
        self.names, self._sources = list(sources), list(sources.values())
        self.notes = [line for source in self._sources for line in source.notes]
        self.available = [len(source) for source in self._sources]
        self.counts = [count if limit == "all" else min(count, limit) for count in self.available]
        self._starts = [0, *accumulate(self.counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, i: int) -> Sample:
        source, index = self._find(i)
        return source[index]

    def lengths(self, i: int) -> np.ndarray:
        """Returns the lengths of a sample's documents, so that balancing does not make every rank read every sample."""
        source, index = self._find(i)
        return source.lengths(index)

    def source_of(self, i: int) -> int:
        return bisect_right(self._starts, i) - 1

    def _find(self, i: int) -> tuple[ValidationSamples, int]:
        source = self.source_of(i)
        return self._sources[source], (i - self._starts[source]) * self.available[source] // self.counts[source]


def position_ranges(seq_len: int) -> list[tuple[int, int]]:
    """Returns the ranges 1, 2, 3 to 4, 5 to 8 and so on, with both ends included."""
    ends = [min(2**power, seq_len) for power in range((seq_len - 1).bit_length() + 1)]
    return [(before + 1, end) for before, end in zip([0, *ends], ends, strict=False)]


def measure_loss(scorer: Scorer, selection: Selection, seq_len: int) -> Tally:
    """The cells are [sources, position ranges]. A position counts the document's tokens that the model has seen.

    So a document that began in an earlier sample counts from the cut: what came before is no context.
    """
    ends = np.array([end for _, end in position_ranges(seq_len)])

    def cells(i: int, offsets: np.ndarray) -> np.ndarray:
        starts = np.append(0, selection[i].document_starts)
        seen = offsets + 1 - starts[starts.searchsorted(offsets, "right") - 1]
        return selection.source_of(i) * len(ends) + ends.searchsorted(seen)

    return scorer.tally(selection, seq_len, (len(selection.names), len(ends)), cells)
