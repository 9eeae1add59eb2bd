"""What every attention kernel offers.

Tensors are [tokens, heads, head_size] with a last stride of 1; the log-sum-exp is [heads, tokens] in fp32. The backward
pass takes the output and log-sum-exp of the whole row, so it also serves for one block of a longer attention. It gives
the same bits each time if `torch.use_deterministic_algorithms` is on.
"""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.libraries import gpu_problem
from ..masks import Mask

Gradients = tuple[Tensor, Tensor, Tensor]


class Needs(NamedTuple):
    """What a run asks of its kernel."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    windowed: bool = False
    deterministic: bool = False
    value_size: int | None = None  # Latent attention has values that are narrower than its keys.


class Kernel(ABC):
    key: str  # It is the value of `kernels.attention` that asks for this kernel.
    name: str
    install: str | None = None  # It is a shell command, or None if the kernel comes with torch.
    shortest = 1  # It hands shorter documents to another kernel.

    def missing(self) -> str | None:
        """Tells why its library cannot be used on this machine."""
        return None

    def unfit(self, needs: Needs) -> str | None:
        """Tells why it could not do this work, even if it were installed."""
        return None

    def takes_narrow_values(self, device: torch.device, head_size: int, value_size: int) -> bool:
        """Tells whether V may be this much narrower than Q and K. If not, the caller pads it."""
        return False

    def for_self_test(self) -> "Kernel":
        """Returns the same kernel, but taking documents that are short enough for a dense reference."""
        return self

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients: ...


def fused_unfit(needs: Needs, least_capability: tuple[int, int], widest_head: int) -> str | None:
    """Returns the limits that all fused GPU kernels have in some form."""
    if problem := gpu_problem(needs.device, least_capability):
        return problem
    if needs.dtype != torch.bfloat16:
        return "it needs train.dtype=bf16"
    if needs.head_size % 8 or needs.head_size > widest_head:
        return f"it takes head sizes in multiples of 8 up to {widest_head} on this GPU, not {needs.head_size}"
    return None


def segments(mask: Mask) -> list[tuple[range, range]]:
    """Returns the queries and keys of each document, or of each ring block."""
    pairs = zip(pairwise(mask.cu_seqlens_q), pairwise(mask.cu_seqlens_k), strict=True)
    return [(range(*queries), range(*keys)) for queries, keys in pairs]
