"""Which rank owns which whole matrices. It needs no torch, so that the planner deals as a run does."""

import heapq
from collections.abc import Mapping
from itertools import accumulate, pairwise

from ...models.spec import Param
from ...parallel_state.layout import Layout
from .matrix import Matrices, MatrixOptimizer

# Small matrices are worked on together, up to this many values. A GPU needs more of them to be busy.
BATCH_VALUES = {False: 2**20, True: 2**25}


def holder_count(param: Param, layout: Layout) -> int:
    """Counts the ranks of one replica among which a weight's matrices are dealt. Whole experts stay where they are."""
    if param.expert_dim is None:
        return layout.size("dp", "ring", "sp", "tp")
    return layout.expert_shards if layout.expert_shards >= 2 * (param.shape[0] // layout.ep) else 1


def deal(counts: Mapping[Matrices, int], owners: int, optimizer: MatrixOptimizer) -> dict[Matrices, list[range]]:
    """Returns each owner's run of the weights or experts of each shape, with the costliest shape first.

    All owners get equally many, and those that are left over go to the owners with the least work so far.
    """
    loads, dealt = [0.0] * owners, {}
    for matrices in sorted(counts, key=lambda each: (optimizer.flops(each), each), reverse=True):
        each, left_over = divmod(counts[matrices], owners)
        numbers = [each] * owners
        for owner in heapq.nsmallest(left_over, range(owners), key=loads.__getitem__):
            numbers[owner] += 1
            loads[owner] += optimizer.flops(matrices)
        dealt[matrices] = [range(*ends) for ends in pairwise(accumulate(numbers, initial=0))]
    return dealt


def batch_size(matrices: Matrices, on_gpu: bool) -> int:
    return max(1, BATCH_VALUES[on_gpu] // matrices.values)
