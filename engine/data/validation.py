"""Gives the samples to validate and evaluate on. They have every target of a source once, in the source's order."""

from functools import cached_property
from typing import Self

import numpy as np

from ..config.schema import Config
from ..config.start_checks import check_validation_has_no_weights
from .corpus import Corpus, Cut, Sample
from .division import Division
from .order import Order
from .packing import Packs, no_targets, share_sizes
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

    @classmethod
    def of(
        cls, corpora: dict[str, Corpus], seq_len: int, division: Division, most_packed: int | None = None
    ) -> dict[str, Self]:
        """Counting packed samples takes packing them all, which the ranks divide. All call it together."""
        opened = {name: cls(corpus, seq_len, most_packed) for name, corpus in corpora.items()}
        share_sizes([(it._packs, range(it._packs.groups.count)) for it in opened.values() if it._packs], division)
        for samples in opened.values():
            if not len(samples):
                raise no_targets(samples._corpus)
        return opened

    @cached_property
    def _count(self) -> int:
        return self._packs.in_one_epoch() if self._packs else -(-(self._corpus.size - 1) // self._seq_len)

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
    check_validation_has_no_weights(data)
    corpora = {corpus.source: corpus for corpus in sources.for_validation(data.valid)}
    if data.valid_share:
        taken = set(corpora)
        for corpus in sources.for_validation(data.train, held_out=True):
            corpora[corpus.source + " (held out)" * (corpus.source in taken)] = corpus
    return ValidationSamples.of(corpora, data.seq_len, sources.division)


def open_for_evaluation(config: Config, sources: Sources | None = None) -> dict[str, ValidationSamples]:
    """Opens the validation data or, if there is none, `data.train`."""
    sources, data = sources or open_sources(config), config.data
    most = None if config.eval.samples == "all" else PACKED_TRAINING_TOKENS
    if validation := open_validation(config, sources):
        return validation
    corpora = {corpus.source: corpus for corpus in sources.for_training(data.train)}
    return ValidationSamples.of(corpora, data.seq_len, sources.division, most)
