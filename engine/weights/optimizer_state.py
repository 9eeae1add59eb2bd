"""Loads an optimizer's state, also into a model that has more tokens than the checkpoint's."""

import torch

from ...models.spec import EMBEDDING, HEAD
from ...parallel_state.pieces import Piece
from ..checkpoint import Checkpoint
from .base import AVERAGED_ROWS

SECOND_MOMENT = "exp_avg_sq"


@torch.no_grad()
def load_optimizer_state(checkpoint: Checkpoint, pieces: dict[str, Piece]) -> None:
    """The state of an added token starts at zero, but for Adam's second moment.

    The bias correction has long ended, so a second moment of zero would make updates of several times the rate. An
    added token is often among the most frequent and the worst predicted, so it gets the largest that any token has:
    for the same gradient, it then moves no further than any of them would.
    """
    known = {key: rows for key, piece in pieces.items() if (rows := _rows_before_growth(checkpoint, key, piece))}
    checkpoint.load({key: piece for key, piece in pieces.items() if key not in known})
    for key, rows in known.items():
        piece = pieces[key]
        old = max(0, rows - piece.offset[0])
        checkpoint.load({key: Piece(piece.data[:old], piece.offset, checkpoint.shapes[key])})
        if (added := piece.data[old:].zero_()).numel() and key.partition("/")[0] == SECOND_MOMENT:
            added.copy_(_largest_row(checkpoint, key)[piece.slices[1:]])


def _rows_before_growth(checkpoint: Checkpoint, key: str, piece: Piece) -> int | None:
    stored, shape = checkpoint.shapes.get(key), piece.full_shape
    if key.partition("/")[2] in (EMBEDDING, HEAD) and stored and stored[1:] == shape[1:] and stored[:1] < shape[:1]:
        return stored[0]
    return None


def _largest_row(checkpoint: Checkpoint, key: str) -> torch.Tensor:
    """Returns each column's maximum over all rows, so that it does not depend on the layout."""
    shape = checkpoint.shapes[key]
    largest = torch.zeros(shape[1:], device="cpu")
    for first in range(0, shape[0], AVERAGED_ROWS):
        checkpoint.load({key: (block := Piece.for_rows(shape, range(shape[0])[first : first + AVERAGED_ROWS]))})
        largest = torch.maximum(largest, block.data.amax(0))
    return largest
