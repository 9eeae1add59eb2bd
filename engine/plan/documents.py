"""The documents that a plan takes a run's samples to have. They decide speed and traffic, and never memory."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ...models.spec import Mixer, ModelSpec


@dataclass(frozen=True, eq=False)
class Documents:
    samples: list[np.ndarray]  # Each has its documents' lengths. What they leave of `data.seq_len` is padding.
    target_share: float  # This share of all tokens, padding included, has a target.
    origin: str  # It tells the user what was assumed.

    @staticmethod
    @lru_cache(maxsize=256)
    def whole(seq_len: int, reason: str = "") -> "Documents":
        """Returns the worst case."""
        return Documents(
            [np.array([seq_len])], 1, f"each sample is taken as one document{', since ' * bool(reason)}{reason}"
        )

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.concatenate(self.samples)

    @cached_property
    def mean_longest(self) -> float:
        """Returns the length of a sample's longest document, as the mean over the samples."""
        return float(np.mean([sample.max(initial=0) for sample in self.samples]))

    def are_whole(self, tokens: int) -> bool:
        """Tells whether each is one of this length."""
        return self._shortest == tokens

    @cached_property
    def _shortest(self) -> int:
        return int(self.lengths.min())

    @lru_cache(maxsize=256)  # noqa: B019 (a search asks again for every layout)
    def flops(self, mixer: Mixer) -> np.ndarray:
        """Returns what each of `lengths` costs in a mixer."""
        distinct, places = np.unique(self.lengths, return_inverse=True)
        return np.array([mixer.flops(length) for length in distinct.tolist()], float)[places]

    @lru_cache(maxsize=256)  # noqa: B019
    def mixing_flops(self, spec: ModelSpec) -> np.ndarray:
        """Returns what each sample costs in all of a model's mixers."""
        by_document = sum(len(places) * self.flops(layer.mixer) for layer, places in spec.kinds.items())
        owners = np.repeat(range(len(self.samples)), [len(sample) for sample in self.samples])
        return np.bincount(owners, by_document, len(self.samples))
