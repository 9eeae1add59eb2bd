"""Defines what a checkpoint stores about the data, and how a run goes on from there."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from ...parallel_state.errors import Refusal
from ..config.data import DataConfig
from .blend import exact_shares
from .boundaries import FORMAT_1, Reading
from .corpus import Corpus
from .integrity import Version, check_unchanged, differ, version_to_store
from .megatron_order import MegatronBlend
from .order import Order, Walk
from .packing import Groups

# This covers permutation.py, order.py, packing.py, blend.py and the fingerprints. Any change to their results needs a
# new version, beside this one.
ORDER_VERSION = 1
NEW_STAGE = "start a new stage: another run.dir, with model.init naming this run"

Range = tuple[NonNegativeInt, NonNegativeInt]
Stream = Corpus | MegatronBlend  # Each has a position of its own.


class SourcePosition(BaseModel):
    path: str
    fingerprint: str
    order: Order
    position: NonNegativeInt = 0
    """Counts the samples taken, over all epochs."""
    tokens: NonNegativeInt = 0
    """Counts the tokens trained on, over all stages."""
    anchor: Range = (0, 0)
    """If the source is packed, this is the group that has `position`, and the position of its first sample."""
    reading: Reading = FORMAT_1
    version: Version | None = None


class BlendSegment(BaseModel):
    """Describes a range of sample numbers that have one blend. The lists have an entry for each source."""

    start: NonNegativeInt
    streams: list[NonNegativeInt]
    weights: list[float] | None
    positions: list[NonNegativeInt]
    sizes: list[PositiveInt] | None = None
    """Holds each source's samples in an epoch, if there are no weights and a source is packed."""
    earlier_turns: NonNegativeInt = 0
    """Counts the samples that earlier stages took of this blend. `positions` are from before those."""

    def turn(self, number: int) -> int:
        return self.earlier_turns + number - self.start

    def blends_like(self, other: "BlendSegment") -> bool:
        mine, theirs = (segment.weights and exact_shares(segment.weights) for segment in (self, other))
        return self.streams == other.streams and mine == theirs


class Position(BaseModel):
    order_version: int = ORDER_VERSION
    consumed: NonNegativeInt = 0
    """Counts the samples trained on in this stage."""
    skipped: list[Range] = []
    """Holds the sample numbers left out so far."""
    phases: list[BlendSegment] = []
    sources: list[SourcePosition] = []
    """A stream's number is its index here. A source that left the blend stays, to go on if it returns."""
    megatron_samples: NonNegativeInt | None = None
    """If Megatron's order is in use, it was drawn for a run of this many samples."""
    validation: Reading = FORMAT_1
    """`data.valid` keeps being read in this way, so that its loss stays comparable."""

    @property
    def next_number(self) -> int:
        return self.consumed + sum(end - first for first, end in self.skipped)


def earlier_position(data: DataConfig, seed: int, earlier: dict[str, Any] | None, new_stage: bool) -> Position:
    """Parses a checkpoint's position, and refuses it if the config cannot go on from there."""
    if earlier is None:
        return Position()
    if (version := earlier.get("order_version")) != ORDER_VERSION:
        raise Refusal(
            f"The checkpoint's sample order has version {version}, and this release of Ithaca knows {ORDER_VERSION}. "
            "Use the release that wrote it, or a later one."
        )
    try:
        state = Position.model_validate(earlier)
    except ValidationError as error:
        fault = error.errors()[0]
        raise Refusal(
            f"The checkpoint's data position is damaged at {'.'.join(map(str, fault['loc']))}: {fault['msg']}. "
            "Use another checkpoint."
        ) from None
    if state.phases:
        _check_settings(data, seed, state, new_stage)
    return state


def take_over(
    data: DataConfig,
    seed: int,
    state: Position,
    corpora: Sequence[Stream],
    entry_weights: Sequence[float | None],
    new_stage: bool,
) -> tuple[Position, list[int], list[str]]:
    """Returns the position to start from, each corpus's stream, and notes on what has changed since `state`."""
    known, notes = len(state.sources), []
    streams = _match(data, seed, state, corpora)
    if known and not new_stage and min(streams) >= known:
        raise Refusal(
            f"data.train ({', '.join(corpus.source for corpus in corpora)}) has nothing in common with the data of "
            f"the checkpoint ({', '.join(source.path for source in state.sources[:known])}). To resume, restore that "
            f"data. For a new experiment, choose another run.dir. To train these weights on the new data, {NEW_STAGE}."
        )
    orders = [source.order for source in state.sources]
    for stream, corpus in zip(streams, corpora, strict=True):
        source = state.sources[stream]
        if stream < known:
            notes += check_unchanged(corpus.source, source.version, corpus.version)
        source.path, source.reading = corpus.source, corpus.reading
        source.version = version_to_store(source.version, corpus.version)
        if known and stream >= known:
            notes.append(f"{corpus.source}: new to this run, and read from its start")
        if source.order.packed != corpus.packed and not new_stage and stream in state.phases[-1].streams:
            raise Refusal(
                f"data.pack is {str(corpus.packed).lower()}, but the checkpoint's position in {corpus.source} holds "
                f"for {str(not corpus.packed).lower()}. Set it back, or {NEW_STAGE}."
            )
        notes += enter_stage(source, data.seq_len, seed, corpus.packed)
    validation = state.validation.under(data) if min(streams) < known else Reading.of(data)
    last, number = state.phases[-1] if state.phases else None, state.next_number
    if new_stage:
        state = Position(sources=state.sources)
    state.validation = validation
    weights = dict(zip(streams, entry_weights, strict=True))
    active = sorted(stream for stream in streams if weights[stream] != 0)
    segment = BlendSegment(
        start=state.next_number,
        streams=active,
        weights=[weight for stream in active if (weight := weights[stream])] or None,
        positions=[state.sources[stream].position for stream in active],
    )
    if not (last and last.blends_like(segment) and all(state.sources[s].order == orders[s] for s in active)):
        if state.phases:
            notes.append(f"the blend changes at sample {segment.start:,}; each source goes on from its position")
        state.phases.append(segment)
    elif new_stage:
        state.phases.append(last.model_copy(update={"start": 0, "earlier_turns": last.turn(number)}))
    return state, streams, notes


def _check_settings(data: DataConfig, seed: int, state: Position, new_stage: bool) -> None:
    was = state.sources[state.phases[-1].streams[0]].order
    fixed: dict[str, tuple[int, int]] = {
        "data.shuffle": (was.shuffle, data.shuffle),
        "data.megatron_order": (state.megatron_samples is not None, data.megatron_order),
    }
    way_out = "leave `data` out of model.init_keep"
    if new_stage and data.megatron_order:
        raise Refusal(f"With data.megatron_order, a new stage cannot go on from an earlier position: {way_out}.")
    if not new_stage:
        fixed |= {"data.seq_len": (was.seq_len, data.seq_len), "train.seed": (was.seed, seed)}
        way_out = NEW_STAGE
    for key, (old, new) in fixed.items():
        if old != new:
            raise Refusal(
                f"{key} is {str(new).lower()}, but the checkpoint's position in the data holds for "
                f"{str(old).lower()}. Set it back, or {way_out}."
            )


def _match(data: DataConfig, seed: int, state: Position, corpora: Sequence[Stream]) -> list[int]:
    """Finds each corpus's stream by its content; the path only tells copies apart. New sources join `state`."""
    free, streams = dict(enumerate(state.sources)), {}
    for moved in False, True:
        for index, corpus in enumerate(corpora):
            same = (s for s, old in free.items() if old.fingerprint == corpus.fingerprint)
            same = (s for s in same if not differ(free[s].version, corpus.version))
            stream = next((s for s in same if moved or free[s].path == corpus.source), None)
            if index not in streams and stream is not None:
                streams[index] = stream
                del free[stream]
    for index, corpus in enumerate(corpora):
        if index not in streams:
            _check_is_new(data, corpus, list(free.values()))
            streams[index] = len(state.sources)
            order = Order(corpus.size, data.seq_len, data.shuffle, seed, streams[index], packed=corpus.packed)
            state.sources.append(SourcePosition(path=corpus.source, fingerprint=corpus.fingerprint, order=order))
    return [streams[index] for index in range(len(corpora))]


def _check_is_new(data: DataConfig, corpus: Stream, unmatched: list[SourcePosition]) -> None:
    """Content that the checkpoint does not know must not stand under the name of a source that it does."""
    changed = f"{corpus.source} has changed since the checkpoint"
    namesakes = [old for old in unmatched if _without_keys(old.path) == _without_keys(corpus.source)]
    if corpus.kind == "plugin" and namesakes:
        raise Refusal(
            f"{changed}: it gives other tokens than {namesakes[-1].path} did. Restore its keys, code and data, the "
            "tokenizer, data.bos, data.eos and data.valid_share. To go on with other keys, keep the earlier entry "
            "beside the new one, with weight 0."
        )
    if not (old := next((old for old in reversed(namesakes) if old.path == corpus.source), None)):
        return
    way_out = "or add the new data as a source under another path."
    if old.fingerprint == corpus.fingerprint:
        raise Refusal(f"{changed}: it has as many tokens, but another checksum. Restore the files, {way_out}")
    if corpus.kind == "conversations" and old.order.seq_len != data.seq_len:  # Other records fit at this length.
        return
    for key in filter(data.is_explicit, ("bos", "eos")):
        if (token := getattr(data, key)) != getattr(old.reading, key):
            raise Refusal(
                f"data.{key} is {token}, but the checkpoint's position in {old.path} holds for other tokens. Set "
                f"data.{key}=auto, or {NEW_STAGE} and without `data` in model.init_keep."
            )
    raise Refusal(
        f"{changed}: it had {old.order.size:,} tokens with fingerprint {old.fingerprint[:8]}, and has {corpus.size:,} "
        f"with {corpus.fingerprint[:8]}. Restore the files and the settings that select their tokens (the tokenizer, "
        f"data.valid_share, data.chat; the weights with data.megatron_order), {way_out}"
    )


def _without_keys(name: str) -> str:
    """A plugin's own keys stand in brackets in its entry's name."""
    return re.sub(r"\[.*\]", "", name)


def enter_stage(source: SourcePosition, seq_len: int, seed: int, packed: bool) -> list[str]:
    """Carries a position over to this run's length, seed and packing."""
    old, position = source.order, source.position
    if (old.seq_len, old.packed) == (seq_len, packed):
        if old.seed != seed:  # The samples stay the same, and so does the position.
            epoch, taken = divmod(source.anchor[0], Groups(old).count) if packed else divmod(position, old.windows)
            is_begun = taken or (packed and position > source.anchor[1])
            source.order = old.in_stage(seq_len, seed, packed, epoch if is_begun else None)
        return []
    before = _epochs(source)
    epoch, frontier = Groups(old).frontier(source.anchor, position) if old.packed else Walk(old).frontier(position)
    source.order = new = old.in_stage(seq_len, seed, packed, epoch if frontier else None)
    if packed:
        source.anchor = Groups(new).beyond(epoch, frontier), position
    else:
        source.position, source.anchor = Walk(new).beyond(epoch, frontier), (0, 0)
    if not ((after := _epochs(source)) or before):
        return []
    was = f"seq_len {old.seq_len:,}" if old.seq_len != seq_len else f"data.pack={str(old.packed).lower()}"
    note = f"{source.path}: the change from {was} passes over {'at most ' * old.packed}{max(after - before, 0):.2%}"
    note += " of an epoch"
    if old.shuffle and max(seq_len, old.seq_len) > old.unit_tokens:
        note += f"; it is shuffled in units of {old.unit_tokens:,} tokens, so longer samples overlap earlier ones"
    return [note]


def _epochs(source: SourcePosition) -> float:
    """Counts the epochs taken. A packed source counts up to the start of the group under way."""
    if source.order.packed:
        return source.anchor[0] / Groups(source.order).count
    return source.position / source.order.windows
