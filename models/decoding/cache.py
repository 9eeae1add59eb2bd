"""What one rank keeps of one sequence between its tokens."""

import math
from collections import defaultdict

import numpy as np
from torch import Tensor

from ..attention.heads import Heads

SPARE_TOKENS = 256  # A full buffer is copied into one that has room for this many more.


class KeysAndValues:
    """Holds some of a sequence's tokens for one layer of softmax attention, by rising position."""

    def __init__(self, on_host: bool = False) -> None:
        self._device = "cpu" if on_host else None
        self._buffers: list[Tensor] = []  # Each is [KV heads, room for tokens, width], as a matmul reads it.
        self._positions = np.empty(0, np.int64)
        self._held = slice(0, 0)

    def __len__(self) -> int:
        return self._held.stop - self._held.start

    @property
    def tensors(self) -> list[Tensor]:
        return [buffer[:, self._held] for buffer in self._buffers]

    def extend(self, tensors: list[Tensor], positions: np.ndarray) -> None:
        """Takes K and V as [tokens, KV heads, width]."""
        if self._held.stop + len(positions) > len(self._positions):
            self._make_room(len(self) + len(positions) + SPARE_TOKENS, tensors)
        new = slice(self._held.stop, self._held.stop + len(positions))
        for buffer, x in zip(self._buffers, tensors, strict=True):
            buffer[:, new] = x.transpose(0, 1)
        self._positions[new], self._held = positions, slice(self._held.start, new.stop)

    def forget_before(self, position: int) -> None:
        passed = int(np.searchsorted(self._positions[self._held], position))
        self._held = slice(self._held.start + passed, self._held.stop)

    def _make_room(self, tokens: int, like: list[Tensor]) -> None:
        buffers, count = [x.new_empty(x.shape[1], tokens, x.shape[2], device=self._device) for x in like], len(self)
        for buffer, held in zip(buffers, self.tensors, strict=False):  # At first nothing is held.
            buffer[:, :count] = held
        self._positions = np.pad(self._positions[self._held], (0, tokens - count))
        self._buffers, self._held = buffers, slice(0, count)


class Cache:
    """By layer, softmax attention keeps this rank's tokens, and any other mixer a state for this rank's heads."""

    def __init__(self, length: int, device_bytes: float = math.inf) -> None:
        """Once the prompt's keys and values take `device_bytes`, those of further layers are offloaded to the host."""
        self._device_bytes = device_bytes
        self.length = length  # It counts the sequence's tokens on all ranks, and so is the next one's position.
        self.keys_and_values = defaultdict[int, KeysAndValues](KeysAndValues)
        self.states = defaultdict[int, dict[Heads, list[Tensor]]](dict)

    def keep_prompt(self, layer: int, keys_and_values: list[Tensor], positions: np.ndarray) -> None:
        self._device_bytes -= sum(x.nbytes for x in keys_and_values)
        self.keys_and_values[layer] = KeysAndValues(on_host=self._device_bytes < 0)
        self.keys_and_values[layer].extend(keys_and_values, positions)
