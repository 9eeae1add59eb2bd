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


class Kernel(ABC):
    key: str  # its word for kernels.attention
    name: str
    install: str | None = None  # a shell command, unless it comes with torch
    shortest = 1  # it hands shorter documents to another kernel

    def missing(self) -> str | None:
        """Why its library cannot be used on this machine."""
        return None

    @abstractmethod
    def unfit(self, needs: Needs) -> str | None:
        """Why it could not do this work, even if it were installed."""

    def for_self_test(self) -> "Kernel":
        """The same, but taking documents that are short enough for a dense reference."""
        return self

    def why_not(self, needs: Needs) -> str | None:
        return self.unfit(needs) or self.missing()

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients: ...


def fused_unfit(needs: Needs, least_capability: tuple[int, int], widest_head: int) -> str | None:
    """The limits that all fused GPU kernels have in some form."""
    if problem := gpu_problem(needs.device, least_capability):
        return problem
    if needs.dtype != torch.bfloat16:
        return "it needs train.dtype=bf16"
    if needs.head_size % 8 or needs.head_size > widest_head:
        return f"it takes head sizes in multiples of 8 up to {widest_head} on this GPU, not {needs.head_size}"
    return None


def segments(mask: Mask) -> list[tuple[range, range]]:
    """The queries and keys of each."""
    pairs = zip(pairwise(mask.cu_seqlens_q), pairwise(mask.cu_seqlens_k), strict=True)
    return [(range(*queries), range(*keys)) for queries, keys in pairs]


def window(mask: Mask) -> tuple[int | None, int | None]:
    """How far a query sees to the left and to the right. Both are None if the mask's reach hides nothing."""
    if mask.window_left is None or mask.window_left >= mask.longest[1] - 1:
        return None, None
    return mask.window_left, 0 if mask.causal else None


def signed_window(mask: Mask) -> dict[str, int]:
    """As keywords for the kernels that write "no limit" as -1."""
    left, right = (-1 if side is None else side for side in window(mask))
    return {"window_size_left": left, "window_size_right": right}


def varlen(q: Tensor, mask: Mask) -> dict[str, Tensor | int | float]:
    """The keywords that FlashAttention 2, 3 and 4 share, forward and backward."""
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "softmax_scale"
    return dict(zip(names, (*mask.cu_seqlens_on(q.device), *mask.longest, q.shape[-1] ** -0.5), strict=True))
