"""Computes seeded permutations without storing them. Checkpoints rely on every constant here."""

from hashlib import blake2b
from typing import Any

import numpy as np

ROUNDS = 6
MIN_BITS = 6  # Halves of a bit or two mix poorly.
MASK = 2**64 - 1


class Permutation:
    """Permutes `range(size)` with a Feistel network on the next power of two, repeated until it lands in range."""

    def __init__(self, size: int, *key: int) -> None:
        self._size = size
        self._bits = max((size - 1).bit_length(), MIN_BITS)
        digest = blake2b(",".join(map(str, key)).encode(), digest_size=8 * ROUNDS).digest()
        self._keys: list[int] = np.frombuffer(digest, "<u8").tolist()

    def __getitem__(self, index: int) -> int:
        while (index := self._encrypt(index)) >= self._size:
            pass
        return index

    def index(self, value: int) -> int:
        """Returns the index at which this value stands."""
        while (value := self._decrypt(value)) >= self._size:
            pass
        return value

    def between(self, start: int, stop: int) -> np.ndarray:
        values = self._encrypt(np.arange(start, min(stop, self._size), dtype=np.uint64))
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = self._encrypt(values[outside])
            outside = outside[values[outside] >= self._size]
        return values.astype(np.int64)

    def _encrypt(self, value: Any) -> Any:
        """Takes an int, or an array of uint64."""
        low_bits = self._bits // 2
        high_bits = self._bits - low_bits
        high, low = value >> low_bits, value & (2**low_bits - 1)
        for key in self._keys:
            high, low = low, high ^ _mixed(low, key, high_bits)
            high_bits, low_bits = low_bits, high_bits
        return high << low_bits | low

    def _decrypt(self, value: int) -> int:
        low_bits = self._bits // 2
        high_bits = self._bits - low_bits
        high, low = value >> low_bits, value & (2**low_bits - 1)
        for key in reversed(self._keys):
            high_bits, low_bits = low_bits, high_bits
            high, low = low ^ _mixed(high, key, high_bits), high
        return high << low_bits | low


def _mixed(half: Any, key: int, bits: int) -> Any:
    mixed = (half ^ key) * 0x9E3779B97F4A7C15 & MASK
    return ((mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & MASK) >> (64 - bits)
