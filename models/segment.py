"""What recomputed layers keep between their forward and backward passes."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .offload import Handle, Offloader


class Segment:
    """Consecutive layers on one micro-batch, of which only the first keeps anything. Most have just one layer.

    When the backward pass reaches the last, `replays` run the others forward again to give each layer its input.
    """

    def __init__(self, replays: Sequence[Callable[[Tensor], Tensor]], offloader: Offloader | None) -> None:
        self._replays, self._offloader = list(replays), offloader
        self._handles: list[Handle] = []

    def save(self, tensors: list[Tensor]) -> None:
        """Each layer calls it in turn. Its input comes first."""
        if not self._handles:
            self._push(tensors)

    def take(self) -> list[Tensor]:
        """Each layer calls it, in reverse, and gets what it saved."""
        if not self._handles:
            raise RuntimeError("a recomputed block frees what it saved, so it cannot run backward twice")
        tensors = self._handles.pop().take()
        while self._replays:
            self._push(tensors)
            tensors = [self._replays.pop(0)(tensors[0])]
        if self._offloader:
            self._offloader.flush()
        return tensors

    def _push(self, tensors: list[Tensor]) -> None:
        self._handles.append(self._offloader.offload(tensors) if self._offloader else Handle(tensors))
