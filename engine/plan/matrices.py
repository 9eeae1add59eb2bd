"""What Muon or GaLore costs the busiest rank, with the matrices dealt as in a run."""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

from ...parallel_state.layout import Layout
from ..optim.dealing import batch_size, deal, holder_count
from ..optim.matrix import Matrices, MatrixOptimizer, expert_count
from .block import pinned
from .model import ModelWork

# A rank holds the batch that it works on, its parts as they arrived, and both ends of two all-to-alls.
BATCHES_IN_TRANSIT = 6


class MatrixWork(NamedTuple):
    """Its counts are of values."""

    state: float = 0  # The rank owns this.
    pinned_state_bytes: float = 0
    visiting_state: float = 0  # This much is on the device at once, if it is offloaded.
    buffers: float = 0
    flops: float = 0
    held: float = 0  # The rank's shards of the matrices have so many.
    sent: float = 0  # The mean rank sends so many to owners, and back.
    exposed: float = 0  # These of them travel before the first batch, or after the last.
    owned: float = 0  # The busiest owner receives and returns so many.
    rounds: float = 0  # It works on so many batches, each between two all-to-alls.
    broadcasts: float = 0  # The replicas share their results in so many.


@lru_cache(maxsize=4096)
def matrix_work(model: ModelWork, layout: Layout, stages: tuple[range, ...], on_gpu: bool) -> MatrixWork:
    sharding, optimizer = model.sharding, model.sharding.optimizer.settings
    if not isinstance(optimizer, MatrixOptimizer):
        return MatrixWork()
    counts: defaultdict[int, Counter[Matrices]] = defaultdict(Counter)  # They go by how many ranks share them out.
    for block, layers in (pair for stage in stages for pair in model.count(stage, 0, 0)):
        for param in block.params.values() if layers.total else ():
            if param.has_gradient and sharding.counts(param) and optimizer.takes(param):
                holders = holder_count(param, layout)
                among = layout.ep * layout.expert_shards // holders if sharding.ep else 1
                counts[holders][Matrices.of(param)] += layers.total * -(-expert_count(param) // among)
    pools = [_pool(optimizer, own, holders, layout.replicas, on_gpu) for holders, own in counts.items()]
    total = MatrixWork(*map(sum, zip(*pools, strict=True)))
    return total._replace(buffers=max((pool.buffers for pool in pools), default=0))


def _pool(
    optimizer: MatrixOptimizer, counts: Counter[Matrices], holders: int, replicas: int, on_gpu: bool
) -> MatrixWork:
    dealt = deal(counts, holders * replicas, optimizer)
    loads = {tuple(map(len, spans)) for spans in zip(*dealt.values(), strict=True)}
    owners = [dict(zip(dealt, load, strict=True)) for load in loads]
    batches = {each: min(batch_size(each, on_gpu), max(own[each] for own in owners)) for each in dealt}
    states = {each: [each.number * a * b for a, b in optimizer.owners_state(each).values()] for each in dealt}
    in_transit = BATCHES_IN_TRANSIT if holders > 1 else 1 + 2 * (replicas > 1)
    held, leaving = sum(count * each.values for each, count in counts.items()) / holders, 1 - 1 / holders
    rounds = max(sum(-(-count // batches[each]) for each, count in own.items()) for own in owners)
    return MatrixWork(
        state=max(sum(count * sum(states[each]) for each, count in own.items()) for own in owners),
        pinned_state_bytes=max(
            sum(pinned(4 * count * size) for each, count in own.items() for size in states[each] if count)
            for own in owners
        ),
        visiting_state=max(count * sum(states[each]) for each, count in batches.items()),
        buffers=max(n * (in_transit * each.values + optimizer.working_values(each)) for each, n in batches.items()),
        flops=max(sum(count * optimizer.flops(each) for each, count in own.items()) for own in owners),
        held=held,
        sent=2 * leaving * held / replicas,
        exposed=2 * leaving * max(count * each.values for each, count in batches.items()),
        owned=2 * leaving * max(sum(count * each.values for each, count in own.items()) for own in owners),
        rounds=rounds * (holders > 1),
        broadcasts=rounds * min(replicas, -(-counts.total() // holders)) * (replicas > 1),
    )
