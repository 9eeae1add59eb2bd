"""Where an optimizer's state lies, and how far its update moves a weight."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...models.spec import Shape

Changes = dict[str, Tensor]  # It has the squared norm of what an update added to this rank's shard of each weight.


def zeros(shape: Shape, device: torch.device, offload: bool) -> Tensor:
    if offload:
        return torch.zeros(shape, dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")
    return torch.zeros(shape, dtype=torch.float32, device=device)


@contextmanager
def on_device(state: dict[str, Tensor], device: torch.device, offloaded: bool) -> Iterator[dict[str, Tensor]]:
    """Offloaded state visits the device, and takes its changes back."""
    if not offloaded:
        yield state
        return
    visiting = {key: x.to(device, non_blocking=True, copy=True) for key, x in state.items()}
    yield visiting
    for key, stored in state.items():
        stored.copy_(visiting.pop(key), non_blocking=True)


@contextmanager
def measured(name: str, weight: Tensor, changes: Changes | None) -> Iterator[None]:
    if changes is None:
        yield
        return
    before = weight.clone()
    yield
    changes[name] = changes.get(name, 0) + squared_norm(before.sub_(weight))


def squared_norm(x: Tensor) -> Tensor:
    """It goes by rows first: in one fp32 sum over millions of elements, the small ones get lost."""
    return torch.linalg.vector_norm(x, dim=-1).double().square().sum()
