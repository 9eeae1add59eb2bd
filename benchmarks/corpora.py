"""The seeded tokens that contenders train on, a step at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ithaca.engine.data.packing import GROUP_SAMPLES, best_fit

SEED = 1
IGNORED = -100  # The peers take this label as no target.
LEARNED_SHARE = 1 / 4


class Rows(NamedTuple):
    """One step's sequences. Each tensor is [sequences, seq_len + 1]."""

    tokens: Tensor
    starts: Tensor | None = None  # It marks the first token of each document but a row's first, and of the padding.
    learned: Tensor | None = None  # It marks the tokens that may be targets.
    padded: bool = False  # Each row's last document is padding.

    @property
    def real_tokens(self) -> int:
        return sum(self.document_lengths())

    @property
    def target_count(self) -> int:
        return int((self.for_transformers()["shift_labels"] != IGNORED).sum())

    def document_lengths(self) -> list[int]:
        """Counts the inputs of each real document."""
        sequences, seq_len = self.tokens[:, :-1].shape
        if self.starts is None:
            return [seq_len] * sequences
        ends = ([*np.flatnonzero(row), *[seq_len] * (not self.padded)] for row in self.starts.numpy())
        return [int(length) for row in ends for length in np.diff(row, prepend=0) if length]

    def for_transformers(self) -> dict[str, Tensor]:
        """Works out the model's arguments without Ithaca's batcher, so that equal losses test that too."""
        inputs, targets = self.tokens[:, :-1], self.tokens[:, 1:].contiguous()
        if self.starts is None:
            return {"input_ids": inputs, "shift_labels": targets}
        places = torch.arange(inputs.shape[1])
        positions = places - (places * self.starts[:, :-1]).cummax(dim=1).values
        ignored = self.starts if self.learned is None else self.starts | ~self.learned
        targets = targets.masked_fill(ignored[:, 1:], IGNORED)
        return {"input_ids": inputs, "shift_labels": targets, "position_ids": positions}


def uniform(vocab_size: int, sequences: int, seq_len: int) -> Iterator[Rows]:
    """Each sequence is one document."""
    generator = torch.Generator().manual_seed(SEED)
    while True:
        yield Rows(torch.randint(vocab_size, (sequences, seq_len + 1), generator=generator))


def skewed(vocab_size: int, sequences: int, seq_len: int) -> Iterator[Rows]:
    """Each sequence is a window, at a random place, on documents with the lengths of `blend.write_skewed`."""
    random = np.random.default_rng(SEED)
    for rows in uniform(vocab_size, sequences, seq_len):
        starts = np.zeros(rows.tokens.shape, bool)
        for row in starts:
            ends = np.cumsum(2 + random.lognormal(6, 1.8, 100_000).astype(np.int64))
            ends -= random.integers(ends[-1] - seq_len)
            row[ends[(ends > 0) & (ends <= seq_len)]] = True
        yield rows._replace(starts=torch.from_numpy(starts))


def conversations(vocab_size: int, sequences: int, seq_len: int) -> Iterator[Rows]:
    return itertools.cycle(epoch_of_conversations(vocab_size, sequences, seq_len))


def epoch_of_conversations(vocab_size: int, sequences: int, seq_len: int) -> list[Rows]:
    """Packs whole conversations and shuffles the samples, as `data.pack` does with a group.

    A row's last token is always padding, so that the same conversations fill a row of TRL's at `max_length=seq_len`.
    """
    random, drawn, room = np.random.default_rng(SEED), [], max(GROUP_SAMPLES, sequences) * seq_len
    while room > 0:
        if len(conversation := _conversation(random, seq_len)) <= seq_len:
            drawn.append(conversation)
            room -= len(conversation)
    bins = best_fit(np.array([len(each) for each in drawn]), seq_len)
    starts, learned = np.zeros((2, bins.max() + 1, seq_len + 1), bool)
    filled = np.zeros(len(starts), np.int64)
    for row, conversation in zip(bins, drawn, strict=True):
        learned[row, filled[row] : filled[row] + len(conversation)] = conversation
        filled[row] += len(conversation)
        starts[row, filled[row]] = True
    tokens = random.integers(vocab_size, size=starts.shape)
    steps = random.permutation(len(starts))[: len(starts) // sequences * sequences].reshape(-1, sequences)
    return [Rows(*(torch.from_numpy(x[rows]) for x in (tokens, starts, learned)), padded=True) for rows in steps]


def _conversation(random: np.random.Generator, seq_len: int) -> np.ndarray:
    """Tells which tokens are learned, in one to four turns of a prompt and an answer."""
    turns = 2 + random.lognormal(np.log(seq_len / 10), 0.8, random.integers(1, 5)).astype(np.int64)
    shares = random.beta(8 * LEARNED_SHARE, 8 * (1 - LEARNED_SHARE), len(turns))
    answers = np.clip((shares * turns).round().astype(np.int64), 1, turns - 1)
    return np.repeat([False, True] * len(turns), np.stack([turns - answers, answers], axis=1).ravel())


CORPORA: dict[str, Callable[[int, int, int], Iterator[Rows]]] = {
    "uniform": uniform,
    "skewed": skewed,
    "conversations": conversations,
}
