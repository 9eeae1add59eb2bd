"""The samples of a run, by index."""

import math
import operator
from bisect import bisect_right
from functools import cache
from itertools import accumulate
from typing import Any

from ...parallel_state.errors import Refusal
from ..config.data import DataConfig
from ..config.schema import Config
from .blend import MIN_SHARE, SizeBlend, WeightedBlend, exact_shares
from .corpus import Corpus, DocumentSpan, Sample
from .order import Walk
from .position import Phase, Position, Range, take_over
from .tokenizer import open_tokenizer


class Samples:
    """Index `i` counts the samples that this run trains on. Lookups are pure, direct and safe from any thread."""

    def __init__(self, start: Position, corpora: dict[int, Corpus], skip: list[Range], notes: list[str]) -> None:
        self.first = start.consumed
        """The index to go on from: 0, unless this is a resume."""
        self._start, self._corpora = start, corpora
        self._walks = [Walk(source.order) for source in start.sources]
        self._blends = [self._blend(phase) for phase in start.phases]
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
        corpus, start, stop = self._locate(i)
        return corpus.sample(start, stop)

    def documents(self, i: int) -> list[DocumentSpan]:
        """What sample `i` is made of, in order. Indices before `first` give what the run had then."""
        corpus, start, stop = self._locate(i)
        return corpus.spans(start, stop)

    def number(self, i: int) -> int:
        """The sample's number, as `data.skip_samples` counts: `i`, moved past the skipped ranges."""
        if i < 0:
            raise IndexError(f"sample {i} is negative")
        return operator.index(i) + self._shifts[bisect_right(self._gaps, i)]

    def state(self, consumed: int) -> dict[str, Any]:
        """JSON for a checkpoint taken after samples `[0, consumed)`, to be given to `open_samples`."""
        return self._after(consumed).model_dump(mode="json")

    def describe(self, planned_samples: int) -> list[str]:
        """Start-up lines, for a run that ends after samples `[0, planned_samples)`. They are plain text."""
        end, phase = self._after(max(planned_samples, self.first)), self._start.phases[-1]
        weights = phase.weights or [self._walks[stream].order.windows for stream in phase.streams]
        shares = dict(zip(phase.streams, map(float, exact_shares(weights)), strict=True))
        lines = []
        for stream, corpus in self._corpora.items():
            epochs = end.sources[stream].position / end.sources[stream].order.windows
            lines.append(
                f"{corpus.source}: {corpus.size:,} tokens, {corpus.documents:,} documents, "
                f"{100 * shares.get(stream, 0):.4g}% of the samples, {epochs:,.2f} epochs"
                + (f" (repeats: up to {math.ceil(epochs):,} times each)" if epochs > 1 else "")
            )
            if unused := corpus.unused_files:
                lines.append(f"{corpus.source}: only .bin/.idx pairs are read, not {len(unused):,} like {unused[0]}")
        return lines + self._notes

    def _blend(self, phase: Phase) -> SizeBlend | WeightedBlend:
        if phase.weights:
            return WeightedBlend(exact_shares(phase.weights))
        return SizeBlend([self._walks[stream].order.windows for stream in phase.streams])

    def _locate(self, i: int) -> tuple[Corpus, int, int]:
        number = self.number(i)
        index = bisect_right(self._start.phases, number, key=lambda phase: phase.start) - 1
        phase = self._start.phases[index]
        member, drawn = self._blends[index].pick(number - phase.start)
        stream = phase.streams[member]
        if stream not in self._corpora:
            raise Refusal(
                f"Sample {number} came from {self._start.sources[stream].path}, which data.train no longer has. "
                "Add it again to look at it."
            )
        walk = self._walks[stream]
        start = walk.window(phase.positions[member] + drawn) * walk.order.seq_len
        return self._corpora[stream], start, start + walk.order.seq_len + 1

    def _after(self, consumed: int) -> Position:
        if consumed < self.first:
            raise ValueError(f"the run started at sample {self.first}, so it has no position at {consumed}")
        state, phase, blend = self._start.model_copy(deep=True), self._start.phases[-1], self._blends[-1]
        begin, end = self._start.next_number, self.number(consumed - 1) + 1 if consumed else 0
        state.consumed = operator.index(consumed)
        state.skipped = [(first, last) for first, last in self._skipped if first < end]
        sources = [state.sources[stream] for stream in phase.streams]
        for source, origin, drawn in zip(sources, phase.positions, blend.counts(end - phase.start), strict=True):
            source.tokens += (origin + drawn - source.position) * source.order.seq_len
            source.position = origin + drawn
        for first, last in state.skipped:
            if last > begin:  # skipped samples move a source on, but were not trained on
                before, after = blend.counts(max(first, begin) - phase.start), blend.counts(last - phase.start)
                for source, low, high in zip(sources, before, after, strict=True):
                    source.tokens -= (high - low) * source.order.seq_len
        return state


def open_samples(config: Config, earlier: dict[str, Any] | None = None, *, new_stage: bool = False) -> Samples:
    """Open and check `data.train`. `earlier` is a checkpoint's `Samples.state`, to resume or to begin a stage from."""
    data = config.data
    _check_entries(data)
    get_tokenizer = cache(lambda: open_tokenizer(config))
    corpora = [Corpus(entry.path, config.model.vocab_size, get_tokenizer) for entry in data.train]
    for corpus in corpora:
        if corpus.size <= data.seq_len:
            raise Refusal(
                f"{corpus.source} has {corpus.size:,} tokens, and one sample of data.seq_len={data.seq_len} takes "
                f"{data.seq_len + 1:,}. Lower data.seq_len, or join more files into the source with a folder or glob."
            )
    start, by_stream, notes = take_over(config, corpora, earlier, new_stage)
    return Samples(start, by_stream, data.skip_samples, notes)


def _check_entries(data: DataConfig) -> None:
    if not data.train or not all(entry.path for entry in data.train):
        raise Refusal("data.train lacks a path. Name a Megatron prefix, a text file, a folder or `python-stdlib`.")
    for first, end in data.skip_samples:
        if first >= end:
            raise Refusal(
                f"data.skip_samples: [{first}, {end}) is empty. Sample {first} alone is [{first}, {first + 1}]."
            )
    weights = [entry.weight for entry in data.train if entry.weight is not None]
    if not weights:
        return
    if bare := [entry.path for entry in data.train if entry.weight is None]:
        raise Refusal(f"data.train: {bare[0]} has no weight, and others have. Give all entries a weight, or none.")
    if not any(weights):
        raise Refusal("data.train: every weight is 0. Give a source a positive weight.")
    for entry, share in zip(data.train, exact_shares(weights), strict=True):
        if 0 < share < MIN_SHARE:
            raise Refusal(
                f"data.train: weight {entry.weight} gives {entry.path} a share of {float(share):.3g}, "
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
