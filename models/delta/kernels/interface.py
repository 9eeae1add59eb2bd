"""What every kernel for the gated delta rule offers.

For each token in turn, a value head's state S of [key_dim, value_dim] becomes exp(g) S, then S + beta k (v - Sᵀk)ᵀ, and
the output is Sᵀq.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ..documents import Documents


class DeltaInputs(NamedTuple):
    """All are contiguous. A key head serves consecutive value heads."""

    q: Tensor  # It is [tokens, key heads, key_dim], normalised and scaled.
    k: Tensor  # It has the same shape, and is normalised.
    v: Tensor  # It is [tokens, value heads, value_dim].
    g: Tensor  # It is [tokens, value heads] in fp32: the logarithm of the decay.
    beta: Tensor  # It has that shape and dtype too.


class DeltaNeeds(NamedTuple):
    """What one kind of linear layer asks of its kernel."""

    device: torch.device
    dtype: torch.dtype
    key_heads: int  # It counts those of one call.
    values_per_key: int
    key_dim: int
    value_dim: int
    in_pieces: bool = False  # A ring cuts its documents.
    deterministic: bool = False


class DeltaKernel(ABC):
    """Autograd differentiates its results. A state is [value heads, key_dim, value_dim] in fp32."""

    key: str  # It is the value of `kernels.linear_attention` that asks for this kernel.
    name: str
    install: str | None = None  # It is a shell command, or None if torch is all that the kernel needs.
    tuning_tokens = 0  # It tunes itself in its first call, which should have so many tokens.

    def missing(self) -> str | None:
        """Tells why its library cannot be used on this machine."""
        return None

    def unfit(self, needs: DeltaNeeds) -> str | None:
        """Tells why it could not do this work, even if it were installed."""
        return None

    @abstractmethod
    def documents(self, inputs: DeltaInputs, documents: Documents) -> Tensor:
        """Returns the output, shaped like `v`, for whole documents. Each starts from a state of zeros."""

    @abstractmethod
    def segment(self, inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output and the last state, for part of one document that starts from `state`.

        A ring widens the values by `key_dim` here.
        """
