"""The two kinds of micro-batch that generation runs: one prompt, and the next token of several sequences."""

import copy
from collections.abc import Sequence

import numpy as np
import torch

from ...models.batch import NO_TARGET, MicroBatch
from ...models.decoding.cache import Cache
from ...models.spec import ModelSpec
from ...parallel_state.layout import Layout, padded_length
from ...parallel_state.manager import Group, ProcessGroupManager
from ..plan.spreading import PADDING_TOKENS


def prompt_batch(prompt: Sequence[int], longest: int, spec: ModelSpec, groups: ProcessGroupManager) -> MicroBatch:
    """Experts need equally many tokens on every rank, so all pad to the `longest` prompt that is read at once.

    The padding comes first, so that the layers find the prompt's end at the stream's.
    """
    length = padded_length(longest, groups.layout)
    start = length - len(prompt)
    tokens = np.pad(np.array(prompt, np.int64), (start, 0))
    cu_seqlens = sorted({*range(0, start, PADDING_TOKENS), start, length})
    return MicroBatch(
        tokens, np.full(length, NO_TARGET), cu_seqlens, spec.windows, groups, sequences=[range(start, length)]
    )


def next_tokens_batch(tokens: list[int], caches: list[Cache], most: int, groups: ProcessGroupManager) -> MicroBatch:
    """All ranks pad to the `most` sequences that any has. sp and the ring split nothing here, and each has them all."""
    unsplit = copy.copy(groups)
    unsplit.layout, unsplit.sp, unsplit.ring = Layout(tp=groups.tp.size), Group(), Group()
    length = padded_length(most, unsplit.layout)
    padded = np.pad(np.array(tokens, np.int64), (0, length - len(tokens)))
    batch = MicroBatch(
        padded, np.full(length, NO_TARGET), range(length + 1), (), unsplit, sequences=[range(len(tokens))]
    )
    batch.positions[: len(caches)] = torch.tensor([cache.length for cache in caches])
    batch.continued = caches
    return batch
