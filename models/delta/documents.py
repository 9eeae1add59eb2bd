"""The documents in a run of tokens, as the convolution and the kernels need them on the device."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..memory import DELTA_CHUNK
from ..ops.transfers import copy_to


class Documents:
    """All linear layers of a micro-batch share it, so each tensor is copied once, without making the host wait."""

    def __init__(self, cu_seqlens: Sequence[int], device: torch.device, first_position: int = 0) -> None:
        """A run that continues a document has that one only, and starts at `first_position` in it."""
        self._bounds, self._device, self._first_position = np.array(cu_seqlens, np.int64), device, first_position

    @cached_property
    def positions(self) -> Tensor:
        places = np.arange(self._bounds[-1]) - np.repeat(self._bounds[:-1], np.diff(self._bounds))
        return copy_to(self._device, torch.from_numpy(places + self._first_position))

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return copy_to(self._device, torch.from_numpy(self._bounds))

    @cached_property
    def chunks(self) -> Tensor:
        """Has a row for each chunk of each document: the document's number, and the chunk's in it."""
        counts = -(-np.diff(self._bounds) // DELTA_CHUNK)
        owners = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        return copy_to(self._device, torch.from_numpy(np.stack([owners, places], axis=1)))
