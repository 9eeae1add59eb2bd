"""Terms that are minimised beside the cross-entropy. Each is a function of one token, so no layout can change it."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from .settings import Registry, Settings

if TYPE_CHECKING:
    from torch import Tensor


class Tokens(NamedTuple):
    """Some tokens of a micro-batch. The first three fields carry gradients."""

    cross_entropy: Tensor  # It is fp32, as is the next.
    log_z: Tensor  # It is the log-sum-exp of the logits.
    hidden: Tensor  # It is [tokens, hidden], after the final norm and in the run's dtype.
    targets: Tensor
    positions: Tensor


class LossTerm(Settings):
    @abstractmethod
    def by_token(self, tokens: Tokens) -> Tensor:
        """Returns one number for each token. Its mean over the step's targets is added to what is minimised."""


class ZLoss(LossTerm):
    weight: float

    def by_token(self, tokens: Tokens) -> Tensor:
        return self.weight * tokens.log_z.square()


LOSS_TERMS = Registry("loss term", LossTerm)
