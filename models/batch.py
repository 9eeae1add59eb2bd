"""One rank's share of a micro-batch. Everything here is worked out on the host, ahead of the step."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch

from ..parallel_state.manager import ProcessGroupManager
from .attention.placement import Costs, Placement

NO_TARGET = -100


class MicroBatch:
    """A stream of documents laid end to end, with targets already shifted, cut down to this rank's tokens.

    The ranks of a tp group hold the same tokens.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        targets: np.ndarray,
        cu_seqlens: Sequence[int],
        windows: Iterable[int | None],
        groups: ProcessGroupManager,
        costs: Costs | None = None,
    ) -> None:
        """`cu_seqlens` runs from 0 to the stream's length, which must be a `padded_length`.

        With `costs`, the tokens are placed by document. `places` tells where in the stream this rank's came from.
        """
        self._positions = positions = np.arange(len(tokens)) - np.repeat(cu_seqlens[:-1], np.diff(cu_seqlens))
        layout, rank = groups.layout, (groups.ring.rank, groups.sp.rank)
        placement = (
            Placement.by_document(cu_seqlens, layout, costs) if costs else Placement.in_order(cu_seqlens, layout)
        )
        self.places = places = placement.places(*rank)
        own = np.stack([tokens, targets, positions])[:, places]
        # Each tp rank takes one part of these tokens through the final norm.
        self.targets_by_part: list[int] = (own[1] != NO_TARGET).reshape(layout.tp, -1).sum(1).tolist()
        self.target_count = sum(self.targets_by_part)
        self.routes = {window: placement.routes(*rank, window) for window in windows}
        self._rows = torch.from_numpy(np.ascontiguousarray(own, dtype=np.int64))
        self.loss_weight = torch.ones(())
        self.sums: dict[str, torch.Tensor] = {}  # The forward pass adds up each loss here, over this rank's targets.

    def to(self, device: torch.device, loss_weight: torch.Tensor) -> "MicroBatch":
        """`loss_weight` is what each target counts for: one over the step's targets on all ranks."""
        moved = copy.copy(self)
        moved._rows, moved.loss_weight, moved.sums = _copy_to(device, self._rows), loss_weight, {}
        return moved

    def add_loss(self, name: str, total: torch.Tensor) -> None:
        self.sums[name] = self.sums[name] + total if name in self.sums else total

    @cached_property
    def all_positions(self) -> torch.Tensor:
        """Returns the positions of the whole stream, and not of this rank's tokens alone."""
        return _copy_to(self._rows.device, torch.from_numpy(self._positions))

    @property
    def tokens(self) -> torch.Tensor:
        return self._rows[0]

    @property
    def targets(self) -> torch.Tensor:
        return self._rows[1]

    @property
    def positions(self) -> torch.Tensor:
        return self._rows[2]


def _copy_to(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)
