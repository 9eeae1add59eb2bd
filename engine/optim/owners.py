"""Brings each matrix whole to the one rank that owns it, and the result back to the ranks that hold its shards.

In a round, every rank works on one batch of its own matrices, while the next round's arrive and the last one's results
leave. Replicas own different matrices, and broadcast the results, which also keeps them equal to the bit.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice, zip_longest
from typing import NamedTuple, TypeVar

from torch import Tensor

from ...models.hf_tensors import Box
from ...models.spec import Param
from ...parallel_state.collectives import Pending, all_to_all, broadcast
from ...parallel_state.layout import overlap, within
from ...parallel_state.manager import Group
from .dealing import batch_size, deal
from .matrix import Matrices, MatrixOptimizer

T = TypeVar("T")


class Stack(NamedTuple):
    """Some neighbouring experts of a weight, or all of a plain one, which counts as one expert."""

    name: str
    experts: range


class Batch(NamedTuple):
    matrices: Matrices
    stacks: list[Stack]
    among_own: range  # The stacks lie here among those of this shape that their owner has.


class LocalPart(NamedTuple):
    """What this rank holds of a stack."""

    name: str
    experts: slice  # It lies here in the rank's shard.
    size: int


@dataclass(frozen=True)
class _Round:
    parts: list[LocalPart]  # They are this rank's, in the order of their owners.
    part_sizes: list[int]  # They add those up by owner.
    batch: Batch | None  # This rank owns it.
    places: list[tuple[slice, ...]]  # The parts that arrive go here in the batch. Without any, they come in order.
    arriving_sizes: list[int]


class Owners:
    """The weights that one group of ranks holds. All its ranks, in all replicas, make one and `run` it together."""

    def __init__(
        self,
        params: dict[str, Param],
        box_of: Callable[[Param, int], Box],
        group: Group,
        replicas: Group,
        optimizer: MatrixOptimizer,
        on_gpu: bool,
    ) -> None:
        """`box_of` tells what a rank of the `group` holds of a weight: its experts, rows and columns."""
        self._params, self._box_of, self._group, self._replicas = params, cache(box_of), group, replicas
        by_shape: dict[Matrices, list[Stack]] = defaultdict(list)
        held = {param: self._experts_of(param) for param in set(params.values())}
        for name, param in params.items():
            if held[param]:
                by_shape[Matrices.of(param)].append(Stack(name, held[param]))
        starts = {key: [0, *accumulate(len(stack.experts) for stack in stacks)] for key, stacks in by_shape.items()}
        dealt = deal({key: each[-1] for key, each in starts.items()}, replicas.size * group.size, optimizer)

        def batch(matrices: Matrices, span: range, own: range) -> Batch:
            among_own = range(span.start - own.start, span.stop - own.start)
            return Batch(matrices, list(_cut(by_shape[matrices], starts[matrices], span)), among_own)

        def batches(owner: int) -> Iterator[Batch]:
            for matrices, spans in dealt.items():
                own, size = spans[owner], batch_size(matrices, on_gpu)
                yield from (batch(matrices, own[first : first + size], own) for first in range(0, len(own), size))

        me = replicas.rank * group.size + group.rank
        self.owned = [batch(matrices, spans[me], spans[me]) for matrices, spans in dealt.items() if spans[me]]
        by_replica = (
            zip_longest(*(batches(replica * group.size + rank) for rank in range(group.size)))
            for replica in range(replicas.size)
        )
        # A wave has a round for each replica that still has work.
        self._waves = [
            {replica: self._round(each) for replica, each in enumerate(wave) if each}
            for wave in zip_longest(*by_replica)
        ]

    def run(
        self,
        like: Tensor,
        read: Callable[[LocalPart], Tensor],
        work: Callable[[Batch, Tensor], Tensor],
        write: Callable[[LocalPart, Tensor], None],
    ) -> None:
        """Each part is read once and written once. `work` maps [matrices, rows, columns], typed as `like`."""
        group, replica = self._group, self._replicas.rank

        def send(wave: dict[int, _Round]) -> Pending[Tensor] | None:
            for part in (part for other, each in wave.items() if other != replica for part in each.parts):
                read(part)  # Reading moves the sharded state on, which every replica has.
            if not (own := wave.get(replica)):
                return None
            packed = like.new_empty(sum(own.part_sizes))
            for part, room in _split(packed, own):
                values = read(part)
                room.view(values.shape).copy_(values)
            return all_to_all(packed, own.part_sizes, own.arriving_sizes, group)

        def finish(wave: dict[int, _Round], returning: Pending[Tensor] | None) -> None:
            def share(source: int) -> tuple[_Round, Pending[Tensor]]:
                each = wave[source]
                results = returning.wait() if returning and source == replica else like.new_empty(sum(each.part_sizes))
                return each, broadcast(results, source, self._replicas)

            for each, results in _one_ahead(map(share, wave)):
                for part, values in _split(results.wait(), each):
                    write(part, values)

        def worked(wave: dict[int, _Round], arriving: Pending[Tensor] | None) -> Pending[Tensor] | None:
            if not arriving:
                return None
            own = wave[replica]
            return all_to_all(_worked_on(arriving, own, work), own.arriving_sizes, own.part_sizes, group)

        # A rank by itself has nothing to wait for, so it holds one batch at a time.
        overlapped = _one_ahead if group.size > 1 else iter
        sent = overlapped((wave, send(wave)) for wave in self._waves)
        for wave, returning in overlapped((wave, worked(wave, arriving)) for wave, arriving in sent):
            finish(wave, returning)

    def _experts_of(self, param: Param) -> range:
        spans = [box[0] for rank in range(self._group.size) if all(box := self._box_of(param, rank))]
        return range(spans[0].start, spans[-1].stop) if spans else range(0)

    def _round(self, by_owner: tuple[Batch | None, ...]) -> _Round:
        rank, parts = self._group.rank, []
        for batch in by_owner:
            held = ((stack, self._box_of(self._params[stack.name], rank)) for stack in (batch.stacks if batch else ()))
            parts.append([part for stack, box in held if (part := _part_of(stack, box)).size])
        own = by_owner[rank]
        boxes = [list(self._in_batch(own, holder)) if own else [] for holder in range(self._group.size)]
        arriving = [box for each in boxes for box in each]
        in_order = not own or _lie_end_to_end(arriving, own)
        return _Round(
            parts=[part for each in parts for part in each],
            part_sizes=[sum(part.size for part in each) for each in parts],
            batch=own,
            places=[] if in_order else [tuple(slice(span.start, span.stop) for span in box) for box in arriving],
            arriving_sizes=[sum(map(_size, each)) for each in boxes],
        )

    def _in_batch(self, batch: Batch, holder: int) -> Iterator[Box]:
        """Yields where a rank's parts lie in a batch."""
        firsts = accumulate((len(stack.experts) for stack in batch.stacks), initial=0)
        for stack, first in zip(batch.stacks, firsts, strict=False):
            experts, *others = self._box_of(self._params[stack.name], holder)
            span = within(overlap(experts, stack.experts), stack.experts)
            if _size(box := (range(first + span.start, first + span.stop), *others)):
                yield box


def _worked_on(arriving: Pending[Tensor], own: _Round, work: Callable[[Batch, Tensor], Tensor]) -> Tensor:
    """Returns the results, laid out as the parts arrived."""
    packed = arriving.wait()
    if not own.batch:
        return packed
    number, rows, columns = own.batch.matrices
    if not own.places:
        return work(own.batch, packed.view(-1, rows, columns)).reshape(-1)
    whole = packed.new_empty(len(own.batch.among_own), number * rows, columns)
    parts = packed.split([whole[place].numel() for place in own.places])
    for place, part in zip(own.places, parts, strict=True):
        whole[place] = part.view_as(whole[place])
    whole = work(own.batch, whole.view(-1, rows, columns)).reshape(whole.shape)
    for place, part in zip(own.places, parts, strict=True):
        part.view_as(whole[place]).copy_(whole[place])
    return packed


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yields each item only when the next has been made, and so has started its collective."""
    waiting = list(islice(items, 1))
    for item in items:
        waiting.append(item)
        yield waiting.pop(0)
    yield from waiting


def _cut(stacks: list[Stack], starts: list[int], span: range) -> Iterator[Stack]:
    """Yields what a span covers of stacks that are laid end to end."""
    for index in range(bisect_right(starts, span.start) - 1, bisect_right(starts, span.stop - 1)):
        name, experts = stacks[index]
        yield Stack(name, experts[max(span.start - starts[index], 0) : span.stop - starts[index]])


def _part_of(stack: Stack, held: Box) -> LocalPart:
    experts = overlap(stack.experts, held[0])
    return LocalPart(stack.name, within(experts, held[0]), _size((experts, *held[1:])))


def _split(packed: Tensor, each: _Round) -> Iterator[tuple[LocalPart, Tensor]]:
    return zip(each.parts, packed.split([part.size for part in each.parts]), strict=True)


def _size(box: Box) -> int:
    return math.prod(map(len, box))


def _lie_end_to_end(boxes: list[Box], batch: Batch) -> bool:
    number, rows, columns = batch.matrices
    starts = accumulate(map(_size, boxes), initial=0)
    return all(
        len(box[2]) == columns
        and (len(box[0]) == 1 or len(box[1]) == number * rows)
        and (box[0].start * number * rows + box[1].start) * columns == start
        for box, start in zip(boxes, starts, strict=False)
    )
