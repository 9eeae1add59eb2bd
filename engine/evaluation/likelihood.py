"""Scores continuations. They are packed as documents, so that short ones are not padded to the context's length."""

from collections.abc import Sequence

import numpy as np

from ..data import Sample
from ..data.packing import best_fit
from .scorer import Scorer

SHORTEST_ROW = 256  # Each length of row is compiled apart.


class PackedRequests:
    """Has rows of `length` inputs. The last `targets[i]` tokens of `sequences[i]` are its continuation."""

    def __init__(self, sequences: Sequence[Sequence[int]], targets: Sequence[int], length: int) -> None:
        self._sequences, self._targets, self._length = sequences, targets, length
        self._rows = _rows_of(np.array([len(sequence) for sequence in sequences], np.int64), length + 1)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, i: int) -> Sample:
        tokens, learned, ends = np.zeros(self._length + 1, np.int64), np.zeros(self._length + 1, bool), self._ends(i)
        for request, end in zip(self._rows[i], ends, strict=True):
            tokens[end - len(self._sequences[request]) : end] = self._sequences[request]
            learned[end - self._targets[request] : end] = True
        return Sample(tokens, ends[:-1], learned)

    def requests_at(self, i: int, offsets: np.ndarray) -> np.ndarray:
        return np.array(self._rows[i])[self._ends(i).searchsorted(offsets, "right")]

    def _ends(self, i: int) -> np.ndarray:
        return np.cumsum([len(self._sequences[request]) for request in self._rows[i]], dtype=np.int64)


def log_likelihoods(
    scorer: Scorer, sequences: Sequence[Sequence[int]], targets: Sequence[int], seq_len: int, dp_size: int
) -> list[tuple[float, bool]]:
    """Returns each continuation's log-likelihood, and whether greedy decoding would give it."""
    length = _row_length([len(sequence) for sequence in sequences], seq_len, dp_size)
    packed = PackedRequests(sequences, targets, length)
    tally = scorer.tally(packed, length, (len(sequences),), packed.requests_at, document_mask=True)
    return [(-tally[i].loss * count, tally[i].hits == count) for i, count in enumerate(targets)]


def _row_length(sizes: list[int], seq_len: int, dp_size: int) -> int:
    """Halves the row while that holds the longest request, until each data-parallel rank has a row."""
    length = seq_len
    while length * dp_size > sum(sizes) and length // 2 >= max(max(sizes) - 1, SHORTEST_ROW):
        length //= 2
    return length


def _rows_of(sizes: np.ndarray, capacity: int) -> list[list[int]]:
    """Returns each row's requests, the longest first."""
    bins = best_fit(sizes, capacity)
    rows: list[list[int]] = [[] for _ in range(bins.max(initial=-1) + 1)]
    for request in np.argsort(-sizes, kind="stable").tolist():
        rows[bins[request]].append(request)
    return rows
