"""One rank's share of a micro-batch. Everything here is worked out on the host, ahead of the step."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ..parallel_state.manager import ProcessGroupManager
from .attention.placement import Costs, Placement
from .decoding.cache import Cache
from .ops.transfers import copy_to
from .probe import Probe

NO_TARGET = -100
_TOKENS, _TARGETS, _POSITIONS, _SEQUENCES = range(4)  # They are the rows of one tensor, so one copy moves them all.
PADDING = -1  # It is the source of a token that is in no sample.


class StepBalance(NamedTuple):
    """What the routers' losses need to know of the whole step."""

    token_weight: torch.Tensor  # It is one over the step's tokens on all ranks, without padding.
    last_loads: dict[int, torch.Tensor]  # By layer, it has each expert's tokens in the last step, if there was one.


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
        sequences: Sequence[range] | None = None,
        sources: Sequence[tuple[range, int]] | None = None,
    ) -> None:
        """`cu_seqlens` runs from 0 to the stream's length, which must be a `padded_length`.

        With `costs`, the tokens are placed by document. `places` tells where in the stream this rank's came from.
        Routers need the `sequences`: where each sample lies in the stream, without its padding. A probe needs the
        `sources`: the same, each with the number of its source.
        """
        self._positions = positions = np.arange(len(tokens)) - np.repeat(cu_seqlens[:-1], np.diff(cu_seqlens))
        layout, rank = groups.layout, (groups.ring.rank, groups.sp.rank)
        placement = (
            Placement.by_document(cu_seqlens, layout, costs) if costs else Placement.in_order(cu_seqlens, layout)
        )
        self.places = places = placement.places(*rank)
        rows, self.sequence_count = [tokens, targets, positions], len(sequences or ())
        if sequences is not None:
            rows.append(np.full(len(tokens), len(sequences)))
            for number, span in enumerate(sequences):
                rows[-1][span.start : span.stop] = number
        own = np.stack(rows)[:, places]
        self.routed_count = int((own[_SEQUENCES:] < self.sequence_count).sum())
        # Each tp rank takes one part of these tokens through the final norm.
        self.targets_by_part: list[int] = (own[_TARGETS] != NO_TARGET).reshape(layout.tp, -1).sum(1).tolist()
        self.target_count = sum(self.targets_by_part)
        self.routes = {window: placement.routes(*rank, window) for window in windows}
        self._sources, self._spreads, self._tp = sources, placement.of(*rank), groups.tp
        self.probe: Probe | None = None
        self._rows = torch.from_numpy(np.ascontiguousarray(own, dtype=np.int64))
        self.loss_weight = torch.ones(())
        self.sums: dict[str, torch.Tensor] = {}  # The forward pass adds up each loss here, over this rank's targets.
        self.balance: StepBalance | None = None
        self.loads: dict[int, torch.Tensor] = {}  # By layer, the forward pass counts each expert's tokens here.
        # If this is a dict, each layer leaves its tokens' experts in it, and uses those that it finds there instead.
        self.picks: dict[int, torch.Tensor] | None = None
        self.prompt_cache: Cache | None = None  # The stream ends with a prompt, which the layers leave here.
        self.continued: Sequence[Cache] | None = None  # The stream starts with the next token of each of these.

    def to(
        self,
        device: torch.device,
        loss_weight: torch.Tensor,
        balance: StepBalance | None = None,
        probe: Probe | None = None,
    ) -> "MicroBatch":
        """`loss_weight` is what each target counts for: one over the step's targets on all ranks."""
        moved = copy.copy(self)
        moved._rows, moved.loss_weight, moved.sums = copy_to(device, self._rows), loss_weight, {}
        moved.balance, moved.loads, moved.probe = balance, {}, probe
        return moved

    def add_loss(self, name: str, total: torch.Tensor) -> None:
        self.sums[name] = self.sums[name] + total if name in self.sums else total

    @cached_property
    def all_positions(self) -> torch.Tensor:
        """Returns the positions of the whole stream, and not of this rank's tokens alone."""
        return self._on_device(self._positions)

    @property
    def layer_probe(self) -> Probe | None:
        return self.probe if self.probe and self.probe.by_layer else None

    @cached_property
    def padding_by_route(self) -> list[torch.Tensor]:
        """Tells which of each route's tokens are padding, in the order in which attention has them."""
        by_route = ([self._source_by_place[span.start : span.stop] for span in each.spans] for each in self._spreads)
        return [self._on_device(np.concatenate([np.empty(0), *parts]) == PADDING) for parts in by_route]

    @cached_property
    def padding_in_stream(self) -> torch.Tensor:
        """Tells the same of the tokens that this tp rank holds between sublayers."""
        return self._on_device(self._source_by_place[self.places.reshape(self._tp.size, -1)[self._tp.rank]] == PADDING)

    @property
    def sources(self) -> torch.Tensor:
        return self._on_device(self._source_by_place[self.places])

    @cached_property
    def _source_by_place(self) -> np.ndarray:
        by_place = np.full(len(self._positions), 0 if self._sources is None else PADDING)
        for span, source in self._sources or ():
            by_place[span.start : span.stop] = source
        return by_place

    def _on_device(self, values: np.ndarray) -> torch.Tensor:
        return copy_to(self._rows.device, torch.from_numpy(values))

    @property
    def length(self) -> int:
        """Counts the tokens of the whole stream."""
        return len(self._positions)

    @property
    def tokens(self) -> torch.Tensor:
        return self._rows[_TOKENS]

    @property
    def targets(self) -> torch.Tensor:
        return self._rows[_TARGETS]

    @property
    def positions(self) -> torch.Tensor:
        return self._rows[_POSITIONS]

    @property
    def sequences(self) -> torch.Tensor:
        """Returns each token's sequence, which for padding is `sequence_count`."""
        return self._rows[_SEQUENCES]
