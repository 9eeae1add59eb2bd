"""Gives the samples to validate and evaluate on. They have every target of a source once, in the source's order."""

import numpy as np

from ...parallel_state.errors import Refusal
from ..config.schema import Config
from .corpus import Corpus, Cut, Sample
from .order import Order
from .packing import Packs, no_targets
from .sources import Sources, open_sources

PACKED_TRAINING_TOKENS = 2**30  # Packing all of a training source to evaluate on it could take an hour.


class ValidationSamples:
    def __init__(self, corpus: Corpus, seq_len: int, most_packed: int | None = None) -> None:
        self.notes = corpus.notes
        """These lines are shown at start-up, and count such things as conversations that were left out."""
        self._corpus, self._seq_len = corpus, seq_len
        size = min(corpus.size, most_packed or corpus.size)
        self._packs = Packs(corpus, Order(size, seq_len, False, 0, 0, packed=True)) if corpus.packed else None
        if self._packs and size < corpus.size:
            self.notes = [*self.notes, f"{corpus.source}: only its first {size:,} tokens, unless eval.samples=all"]
        self._count = self._packs.in_one_epoch() if self._packs else -(-(corpus.size - 1) // seq_len)
        if not self._count:
            raise no_targets(corpus)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, i: int) -> Sample:
        return self._cut(i).sample()

    def lengths(self, i: int) -> np.ndarray:
        return self._cut(i).lengths()

    def _cut(self, i: int) -> Cut:
        i = range(self._count)[i]
        return self._packs.cut(i) if self._packs else Cut.window(self._corpus, self._seq_len, i)


def open_validation(config: Config, sources: Sources | None = None) -> dict[str, ValidationSamples]:
    """Opens, by name, the sources of `data.valid` and what `data.valid_share` holds out of each training source.

    With training's `sources`, no file is read or held twice, and one that is in both is pointed out.
    """
    data, sources = config.data, sources or open_sources(config)
    if weighted := [entry.data_name() for entry in data.valid if entry.weight is not None]:
        raise Refusal(f"data.valid: {weighted[0]} has a weight, but each source is validated by itself. Remove it.")
    corpora = {entry.entry_name(): sources.for_validation(entry) for entry in data.valid}
    if data.valid_share:
        taken = set(corpora)
        for entry in data.train:
            name = entry.entry_name()
            corpora[name + " (held out)" * (name in taken)] = sources.for_validation(entry, held_out=True)
    return {name: ValidationSamples(corpus, data.seq_len) for name, corpus in corpora.items()}


def open_for_evaluation(config: Config, sources: Sources | None = None) -> dict[str, ValidationSamples]:
    """Opens the validation data or, if there is none, `data.train`."""
    sources, data = sources or open_sources(config), config.data
    most = None if config.eval.samples == "all" else PACKED_TRAINING_TOKENS
    return open_validation(config, sources) or {
        entry.entry_name(): ValidationSamples(sources.for_training(entry), data.seq_len, most) for entry in data.train
    }
