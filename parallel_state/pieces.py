"""A rank's part of a sharded tensor. Initialisers, weight readers and checkpoints all fill or store these."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Piece:
    """A box of a larger tensor. It may be empty, and several ranks may hold the same box."""

    data: torch.Tensor  # A plain tensor; writing into it changes the parameter or state that it belongs to.
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Piece":
        return cls(tensor, (0,) * tensor.dim(), tuple(tensor.shape))

    @classmethod
    def for_rows(cls, shape: tuple[int, ...], rows: range) -> "Piece":
        """Makes room on the host for some whole rows of a weight, in fp32."""
        data = torch.empty(len(rows), *shape[1:], dtype=torch.float32, device="cpu")
        return cls(data, (rows.start, *[0] * len(shape[1:])), shape)

    @property
    def ranges(self) -> tuple[range, ...]:
        return tuple(range(start, start + size) for start, size in zip(self.offset, self.data.shape, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        """`full[piece.slices]` is this piece."""
        return tuple(slice(span.start, span.stop) for span in self.ranges)
