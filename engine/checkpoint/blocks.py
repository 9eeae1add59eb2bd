"""Cuts a weight into blocks, so that reading all of it takes little memory."""

import math
from collections.abc import Iterator

import torch

from ...models.hf_tensors import Box
from ...models.spec import Shape
from ...parallel_state.pieces import Piece


def blocks_of(box: Box, most_values: int) -> Iterator[Box]:
    """Yields whole rows, in their order. An expert that is too large for a block is cut into its own rows."""
    first, row_values = box[0], math.prod(map(len, box[1:]))
    if len(box) > 2 and row_values > most_values:
        return ((range(index, index + 1), *rest) for index in first for rest in blocks_of(box[1:], most_values))
    step = max(1, most_values // row_values)
    return ((first[start : start + step], *box[1:]) for start in range(0, len(first), step))


def room_for(box: Box, shape: Shape, dtype: torch.dtype = torch.float32) -> Piece:
    """Makes room on the host for a box of a weight."""
    data = torch.empty([len(span) for span in box], dtype=dtype, device="cpu")
    return Piece(data, tuple(span.start for span in box), shape)
