"""What FSDP holds on a rank at a moment of a step, in the order of `runtime/sharding.py`."""

from collections.abc import Sequence
from typing import NamedTuple

from ...parallel_state.layout import overlap
from .block import Footprint
from .work import NF4_BYTES, Work

TABLE = -1  # A unit is a layer's number, or this for the embedding or the head.


class Moment(NamedTuple):
    """The units in use have their weights `gathered`, or are `summing` gradients."""

    done: range | None = None  # The backward pass is past the head and these layers.
    gathered: Sequence[int] = ()
    summing: Sequence[int] = ()
    arriving: int | None = None  # This unit's weights are on their way in,
    leaving: int | None = None  # and this one's gradients on their way out.


class Held(NamedTuple):
    gradients: float
    buffers: float
    gathered: float


class WeightMemory:
    """It counts the bytes of one of a `Work`'s pools, on one pipeline rank."""

    def __init__(self, work: Work, pp_rank: int) -> None:
        self._work, self.held = work, work.held(pp_rank)
        self._drops_weights = work.memory.reshard_weights_layers
        self._drops_gradients = work.memory.reshard_gradients_layers * (work.shards > 1)
        self._resharded_gradients = work.held(pp_rank, self._drops_gradients).trained
        self._kept = self.held + work.held(pp_rank, self._drops_weights) * -1
        self.masters = 4 * self.held.trained / work.shards
        frozen = self.held.gathered - self.held.trained
        self.frozen = work.value_bytes * frozen / work.shards + NF4_BYTES * self.held.packed

    def at(self, moment: Moment) -> Held:
        """Returns the bytes besides the shards. With several micro-batches, a middle one needs the most."""
        work, shards, several = self._work, self._work.shards, self._work.shape.micro_batches > 1
        in_use = sum(self._whole(self._size(unit)) for unit in moment.gathered if self._gathers(unit))
        weights = self._whole(self._kept) + in_use
        if several:
            reduced = self._resharded_gradients
            summing = sum(self._size(unit).trained for unit in moment.summing if self._reduces(unit))
            whole = self.held.trained - reduced + summing
        else:
            head, done = work.model.table * (moment.done is not None and not work.spec.tied), moment.done or range(0)
            freed = work.model.size(overlap(done, range(work.last(self._drops_weights).start)))
            weights -= self._whole(freed + head * (not self._drops_weights), trained=True)
            reduced = (work.model.size(done) + head).trained
            whole = sum(self._size(unit).trained for unit in moment.summing)
        buffers = self._arriving(moment.arriving) + self._leaving(moment.leaving)
        return Held(gradients=4 * (whole + reduced / shards), buffers=buffers, gathered=weights)

    def _arriving(self, unit: int | None) -> float:
        """Counts the cast shards of weights that are being gathered, and the copy of those that share a collective."""
        work = self._work
        if unit is None or work.shards == 1 or work.value_bytes == 4 or not self._gathers(unit):
            return 0
        return work.value_bytes * (self._size(unit).trained / work.shards + self._size(unit).bundled)

    def _leaving(self, unit: int | None) -> float:
        """Counts the buffers of gradients that are being reduced."""
        work, several = self._work, self._work.shape.micro_batches > 1
        if unit is None or work.shards == 1:
            return 0
        size, is_counted = self._size(unit), several and not self._reduces(unit)
        received_terms = work.device == "cpu"  # Gloo receives every term before it sums them.
        copied = size.bundled * (size.bundled < size.trained)
        return 4 * (size.trained * ((not is_counted) + received_terms + several / work.shards) + copied)

    def in_the_optimizer(self) -> Held:
        frozen = self._whole(self._kept) - self._whole(self._kept, trained=True)
        return Held(gradients=self.masters, buffers=0, gathered=frozen)

    def _size(self, unit: int) -> Footprint:
        return self._work.model.table if unit == TABLE else self._work.model.blocks[unit].size

    def _gathers(self, unit: int) -> bool:
        """The tables are resharded if the last layer is."""
        return unit % len(self._work.spec.layers) in self._work.last(self._drops_weights)

    def _reduces(self, unit: int) -> bool:
        return unit % len(self._work.spec.layers) in self._work.last(self._drops_gradients)

    def _whole(self, size: Footprint, trained: bool = False) -> float:
        """One rank by itself computes with its own shards, if they have the run's dtype."""
        work = self._work
        if work.shards == 1:
            return work.value_bytes * size.trained * (work.value_bytes < 4)
        return work.value_bytes * (size.trained if trained else size.gathered)
