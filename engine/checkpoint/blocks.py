"""Room for one block of a weight, so that reading all of it takes little memory."""

import torch

from ...models.hf_tensors import Box
from ...models.spec import Shape
from ...parallel_state.pieces import Piece


def room_for(box: Box, shape: Shape, dtype: torch.dtype = torch.float32) -> Piece:
    """Makes room on the host for a box of a weight."""
    data = torch.empty([len(span) for span in box], dtype=dtype, device="cpu")
    return Piece(data, tuple(span.start for span in box), shape)
