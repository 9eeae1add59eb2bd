"""What a checkpoint stores about the data, and how a run takes it over."""

from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from ...parallel_state.errors import Refusal
from ..config.schema import Config
from .blend import exact_shares
from .corpus import Corpus
from .order import Order, Walk

# Covers permutation.py, order.py, blend.py and the fingerprints. Any change to their results needs a new version,
# beside this one.
ORDER_VERSION = 1

Range = tuple[NonNegativeInt, NonNegativeInt]


class SourcePosition(BaseModel):
    path: str
    fingerprint: str
    order: Order
    position: NonNegativeInt = 0
    """Windows taken, over all epochs."""
    tokens: NonNegativeInt = 0
    """Tokens trained on, over all stages."""


class Phase(BaseModel):
    """A stretch of sample numbers with one blend. The lists run in parallel."""

    start: NonNegativeInt
    streams: list[NonNegativeInt]
    weights: list[float] | None
    positions: list[NonNegativeInt]

    def blends_like(self, other: "Phase") -> bool:
        mine, theirs = (phase.weights and exact_shares(phase.weights) for phase in (self, other))
        return self.streams == other.streams and mine == theirs


class Position(BaseModel):
    order_version: int = ORDER_VERSION
    consumed: NonNegativeInt = 0
    """Samples trained on in this stage."""
    skipped: list[Range] = []
    """The sample numbers left out so far."""
    phases: list[Phase] = []
    sources: list[SourcePosition] = []
    """By stream. Sources that left the blend stay, and go on from their position if they come back."""

    @property
    def next_number(self) -> int:
        return self.consumed + sum(end - first for first, end in self.skipped)


def take_over(
    config: Config, corpora: list[Corpus], earlier: dict[str, Any] | None, new_stage: bool
) -> tuple[Position, dict[int, Corpus], list[str]]:
    """The position to start from, the corpora by stream, and what the user should know about the handover."""
    state = Position() if earlier is None else _parse(earlier)
    if state.phases:
        _check_settings(config, state.sources[state.phases[-1].streams[0]].order, new_stage)
    known, notes = len(state.sources), []
    streams = _match(config, state, corpora)
    if known and not new_stage and min(streams) >= known:
        raise Refusal(
            f"data.train ({', '.join(corpus.source for corpus in corpora)}) has nothing in common with the data of "
            f"the checkpoint ({', '.join(source.path for source in state.sources)}). Restore that data, or start a "
            "new stage: another run.dir, with model.init naming this run."
        )
    for stream, corpus in zip(streams, corpora, strict=True):
        state.sources[stream].path = corpus.source
        if known and stream >= known:
            notes.append(f"{corpus.source}: new to this run, and read from its start")
        notes += _enter_stage(config, state.sources[stream])
    if new_stage:
        state = Position(sources=state.sources)
    weights = dict(zip(streams, (entry.weight for entry in config.data.train), strict=True))
    active = sorted(stream for stream in streams if weights[stream] != 0)
    phase = Phase(
        start=state.next_number,
        streams=active,
        weights=[weight for stream in active if (weight := weights[stream])] or None,
        positions=[state.sources[stream].position for stream in active],
    )
    if not (state.phases and state.phases[-1].blends_like(phase)):
        if state.phases:
            notes.append(f"the blend changes at sample {phase.start:,}; each source goes on from its position")
        state.phases.append(phase)
    return state, dict(zip(streams, corpora, strict=True)), notes


def _parse(earlier: dict[str, Any]) -> Position:
    if (version := earlier.get("order_version")) != ORDER_VERSION:
        raise Refusal(
            f"The checkpoint's sample order has version {version}, and this release of Ithaca knows {ORDER_VERSION}. "
            "Use the release that wrote it, or a later one."
        )
    try:
        return Position.model_validate(earlier)
    except ValidationError as error:
        fault = error.errors()[0]
        raise Refusal(
            f"The checkpoint's data position is damaged at {'.'.join(map(str, fault['loc']))}: {fault['msg']}. "
            "Use another checkpoint."
        ) from None


def _check_settings(config: Config, was: Order, new_stage: bool) -> None:
    fixed: dict[str, tuple[int, int]] = {"data.shuffle": (was.shuffle, config.data.shuffle)}
    way_out = "leave `data` out of model.init_keep"
    if not new_stage:
        fixed |= {"data.seq_len": (was.seq_len, config.data.seq_len), "train.seed": (was.seed, config.train.seed)}
        way_out = "start a new stage: another run.dir, with model.init naming this run"
    for key, (old, new) in fixed.items():
        if old != new:
            raise Refusal(
                f"{key} is {str(new).lower()}, but the checkpoint's position in the data holds for "
                f"{str(old).lower()}. Set it back, or {way_out}."
            )


def _match(config: Config, state: Position, corpora: list[Corpus]) -> list[int]:
    """Each corpus's stream. Content identifies a source; the path only tells copies apart. New ones join `state`."""
    free, streams = dict(enumerate(state.sources)), {}
    for moved in False, True:
        for index, corpus in enumerate(corpora):
            same = (s for s, old in free.items() if old.fingerprint == corpus.fingerprint)
            stream = next((s for s in same if moved or free[s].path == corpus.source), None)
            if index not in streams and stream is not None:
                streams[index] = stream
                del free[stream]
    for index, corpus in enumerate(corpora):
        if index in streams:
            continue
        if old := next((old for old in free.values() if old.path == corpus.source), None):
            raise Refusal(
                f"{corpus.source} has changed since the checkpoint: it had {old.order.size:,} tokens with fingerprint "
                f"{old.fingerprint[:8]}, and has {corpus.size:,} with {corpus.fingerprint[:8]}. Restore the files "
                "(and, for raw text, the tokenizer), or add the new data as a source under another path."
            )
        streams[index] = len(state.sources)
        order = Order(corpus.size, config.data.seq_len, config.data.shuffle, config.train.seed, streams[index])
        state.sources.append(SourcePosition(path=corpus.source, fingerprint=corpus.fingerprint, order=order))
    return [streams[index] for index in range(len(corpora))]


def _enter_stage(config: Config, source: SourcePosition) -> list[str]:
    """Carry a position over to this run's length and seed."""
    old, seq_len = source.order, config.data.seq_len
    if (old.seq_len, old.seed) == (seq_len, config.train.seed):
        return []
    epochs = source.position / old.windows
    source.order, source.position = Walk(old).next_stage(source.position, seq_len, config.train.seed)
    if old.seq_len == seq_len or not epochs:
        return []
    passed = max(source.position / source.order.windows - epochs, 0)
    note = f"{source.path}: the change from seq_len {old.seq_len:,} passes over {passed:.2%} of an epoch"
    if old.shuffle and max(seq_len, old.seq_len) > old.unit_tokens:
        note += f"; it is shuffled in units of {old.unit_tokens:,} tokens, so longer samples overlap earlier ones"
    return [note]
