"""Gives the samples of a run by index."""

import operator
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from ...parallel_state.errors import Refusal
from ..config.data import DataConfig
from ..config.schema import Config
from .blend import MIN_SHARE, SizeBlend, WeightedBlend, exact_shares
from .corpus import Corpus, Cut, DocumentSpan, Sample
from .megatron_order import MegatronBlend, check_megatron_order
from .order import Order, Walk
from .packing import Packs, share_sizes
from .position import BlendSegment, Position, Range, earlier_position, take_over
from .sources import Sources, open_sources

if TYPE_CHECKING:
    from ..job.team import Team


class Windows:
    """Finds a source's samples by position. They are cut every `seq_len` tokens, wherever its documents end."""

    def __init__(self, corpus: Corpus, order: Order) -> None:
        self._corpus, self._walk, self.per_epoch = corpus, Walk(order), order.windows

    def cut(self, position: int) -> Cut:
        return Cut.window(self._corpus, self._walk.order.seq_len, self._walk.window(position))

    def describe(self, position: int, share: float) -> list[str]:
        return self._corpus.describe(share, position / self.per_epoch)


Feed = Windows | Packs | MegatronBlend
Anchors = dict[int, Range]  # It maps the number of each packed stream to its anchor.


class Samples:
    """Index `i` counts the samples that this run trains on. Lookups are pure, and safe from any thread."""

    def __init__(
        self, sources: Sources, start: Position, feeds: Mapping[int, Feed], skip: list[Range], notes: list[str]
    ) -> None:
        self.sources = sources
        """`open_validation` shares these, so that no file is read twice."""
        sources.validation = start.validation
        self.first = start.consumed
        """Training goes on from this index, which is 0 unless the run resumes."""
        self._start, self._feeds = start, feeds
        self._blends = [self._blend(segment) for segment in start.phases]
        # What lies behind the position is history, which the config can no longer change.
        ahead = [(max(first, start.next_number), end) for first, end in skip if end > start.next_number]
        self._skipped = _merge(start.skipped + ahead)
        self._shifts = [0, *accumulate(end - first for first, end in self._skipped)]
        self._gaps = [first - shift for (first, _), shift in zip(self._skipped, self._shifts, strict=False)]
        self._notes = notes + [
            f"data.skip_samples [{first}, {end}): samples before {start.next_number:,} are past, and stay as they were"
            for first, end in skip
            if not any(low <= first and end <= high for low, high in self._skipped)
        ]

    def __getitem__(self, i: int) -> Sample:
        return self._cut(i).sample()

    def lengths(self, i: int) -> np.ndarray:
        """Returns the lengths of sample `i`'s documents, without reading its tokens."""
        return self._cut(i).lengths()

    def documents(self, i: int) -> list[DocumentSpan]:
        """Lists what sample `i` is made of, in order. Indices before `first` give what the run had then."""
        return self._cut(i).spans()

    def number(self, i: int) -> int:
        """Returns the sample's number, as `data.skip_samples` counts: `i`, moved past the skipped ranges."""
        if i < 0:
            raise IndexError(f"sample {i} is negative")
        return operator.index(i) + self._shifts[bisect_right(self._gaps, i)]

    def anchors(self, consumed: int) -> Anchors:
        """Finds the group under way in each packed source. This is the only part of `state` that reads the data."""
        if not (packs := {stream: feed for stream, feed in self._feeds.items() if isinstance(feed, Packs)}):
            return {}
        segment, positions = self._start.phases[-1], {stream: self._start.sources[stream].position for stream in packs}
        drawn = self._blends[-1].counts(segment.turn(self._end(consumed)))
        positions |= zip(segment.streams, map(operator.add, segment.positions, drawn), strict=True)
        return {stream: feed.anchor(positions[stream]) for stream, feed in packs.items()}

    def state(self, consumed: int, anchors: Anchors | None = None) -> dict[str, Any]:
        """Returns JSON for a checkpoint taken after samples `[0, consumed)`, to be given to `open_samples`."""
        state = self._after(consumed)
        for stream, anchor in (self.anchors(consumed) if anchors is None else anchors).items():
            state.sources[stream].anchor = anchor
        return state.model_dump(mode="json")

    def describe(self, planned_samples: int) -> list[str]:
        """Returns start-up lines in plain text, for a run that ends after samples `[0, planned_samples)`."""
        end, segment = self._after(max(planned_samples, self.first)), self._start.phases[-1]
        weights = segment.weights or self._sizes(segment)
        shares = dict(zip(segment.streams, map(float, exact_shares(weights)), strict=True))
        lines = []
        for stream, feed in self._feeds.items():
            lines += feed.describe(end.sources[stream].position, shares.get(stream, 0))
        return list(dict.fromkeys(lines + self._notes))

    def _sizes(self, segment: BlendSegment) -> list[int]:
        return segment.sizes or [max(self._start.sources[stream].order.windows, 1) for stream in segment.streams]

    def _blend(self, segment: BlendSegment) -> SizeBlend | WeightedBlend:
        return WeightedBlend(exact_shares(segment.weights)) if segment.weights else SizeBlend(self._sizes(segment))

    def _cut(self, i: int) -> Cut:
        number = self.number(i)
        index = bisect_right(self._start.phases, number, key=lambda segment: segment.start) - 1
        segment = self._start.phases[index]
        member, drawn = self._blends[index].pick(segment.turn(number))
        stream = segment.streams[member]
        if stream not in self._feeds:
            raise Refusal(
                f"Sample {number} came from {self._start.sources[stream].path}, which data.train no longer has. "
                "Add it again to look at it."
            )
        return self._feeds[stream].cut(segment.positions[member] + drawn)

    def _end(self, consumed: int) -> int:
        return self.number(consumed - 1) + 1 if consumed else 0

    def _after(self, consumed: int) -> Position:
        if consumed < self.first:
            raise ValueError(f"the run started at sample {self.first}, so it has no position at {consumed}")
        state, segment, blend = self._start.model_copy(deep=True), self._start.phases[-1], self._blends[-1]
        begin, end = self._start.next_number, self._end(consumed)
        state.consumed = operator.index(consumed)
        state.skipped = [(first, last) for first, last in self._skipped if first < end]
        sources = [state.sources[stream] for stream in segment.streams]
        for source, origin, drawn in zip(sources, segment.positions, blend.counts(segment.turn(end)), strict=True):
            source.tokens += (origin + drawn - source.position) * source.order.seq_len
            source.position = origin + drawn
        for first, last in state.skipped:
            if last > begin:  # Skipped samples move a source on, but were not trained on.
                before, after = blend.counts(segment.turn(max(first, begin))), blend.counts(segment.turn(last))
                for source, low, high in zip(sources, before, after, strict=True):
                    source.tokens -= (high - low) * source.order.seq_len
        return state


def open_samples(
    config: Config, earlier: dict[str, Any] | None = None, *, new_stage: bool = False, team: "Team | None" = None
) -> Samples:
    """Opens and checks `data.train`. `earlier` is a checkpoint's `Samples.state`, to resume or start a stage from.

    With a `team`, all of its ranks call this together, and divide the work.
    """
    data, seed = config.data, config.train.seed
    check_entries(data)
    if data.megatron_order:
        check_megatron_order(data, seed)
    state = earlier_position(data, seed, earlier, new_stage)
    sources = open_sources(config, state, resumes=bool(earlier) and not new_stage, team=team)
    corpora, division = sources.for_training(data.train), sources.division
    for corpus in corpora:
        if corpus.size <= data.seq_len and not corpus.packed:
            raise Refusal(
                f"{corpus.source} has {corpus.size:,} tokens, and one sample of data.seq_len={data.seq_len} takes "
                f"{data.seq_len + 1:,}. Lower data.seq_len, set data.pack=true, or join more files into the source "
                "with a folder or glob."
            )
    if data.megatron_order:
        state.megatron_samples = state.megatron_samples or config.timetable().samples_after(config.train.steps)
        blend = MegatronBlend(data, seed, corpora, state.megatron_samples, division)
        start, (stream,), notes = take_over(data, seed, state, [blend], [None], new_stage)
        return Samples(sources, start, {stream: blend}, data.skip_samples, notes)
    start, streams, notes = take_over(data, seed, state, corpora, [entry.weight for entry in data.train], new_stage)
    feeds: dict[int, Windows | Packs] = {}
    for stream, corpus in zip(streams, corpora, strict=True):
        order, anchor = start.sources[stream].order, start.sources[stream].anchor
        feeds[stream] = Packs(corpus, order, anchor, division.tick) if corpus.packed else Windows(corpus, order)
    share_sizes([(feed, feed.first_groups()) for feed in feeds.values() if isinstance(feed, Packs)], division)
    segment = start.phases[-1]
    if not (segment.weights or segment.sizes) and any(corpus.packed for corpus in corpora):
        segment.sizes = [feeds[stream].per_epoch for stream in segment.streams]
    return Samples(sources, start, feeds, data.skip_samples, notes)


def check_entries(data: DataConfig) -> None:
    if not data.train:
        raise Refusal("data.train lacks a path. Name a Megatron prefix, a text file, a folder or `python-stdlib`.")
    for first, end in data.skip_samples:
        if first >= end:
            raise Refusal(
                f"data.skip_samples: [{first}, {end}) is empty. Sample {first} alone is [{first}, {first + 1}]."
            )
    weights = [entry.weight for entry in data.train if entry.weight is not None]
    if not weights:
        return
    if bare := [entry.data_name() for entry in data.train if entry.weight is None]:
        raise Refusal(f"data.train: {bare[0]} has no weight, and others have. Give all entries a weight, or none.")
    if not any(weights):
        raise Refusal("data.train: every weight is 0. Give a source a positive weight.")
    for entry, share in zip(data.train, exact_shares(weights), strict=True):
        if 0 < share < MIN_SHARE:
            raise Refusal(
                f"data.train: weight {entry.weight} gives {entry.data_name()} a share of {float(share):.3g}, "
                f"under the limit of {float(MIN_SHARE):g}. Raise it, or make it 0."
            )


def _merge(ranges: list[Range]) -> list[Range]:
    merged: list[Range] = []
    for first, end in sorted(ranges):
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((first, end))
    return merged
