"""Moves boxes of weights into tensors, a block at a time, so that reading all of one takes little memory."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from ...models.spec import Shape
from ...parallel_state.layout import within
from ...parallel_state.pieces import Piece
from ..storage.locations import Location
from .boxes import Box, Values, intersection, shape_of
from .files import CorruptCheckpoint


def room_for(box: Box, shape: Shape, dtype: torch.dtype = torch.float32) -> Piece:
    """Makes room on the host for a box of a weight."""
    data = torch.empty(shape_of(box), dtype=dtype, device="cpu")
    return Piece(data, tuple(span.start for span in box), shape)


@torch.no_grad()
def fill(pieces: Mapping[str, Piece], blocks: Iterable[Values], folder: Location) -> None:
    filled: Counter[str] = Counter()
    for key, box, raw, dtype in blocks:
        wanted = pieces[key].ranges
        common = intersection(wanted, box)
        values = torch.from_numpy(raw).view(getattr(torch, dtype)).view(shape_of(box))
        target = pieces[key].data[tuple(map(within, common, wanted))]
        filled[key] += target.copy_(values[tuple(map(within, common, box))]).numel()
    for key, piece in pieces.items():
        if filled[key] != piece.data.numel():
            raise CorruptCheckpoint(f"{folder} lacks a part of {key}")
