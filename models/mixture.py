"""What the families that have experts share."""

from abc import abstractmethod
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from .architecture import Architecture
from .ffn.experts import MOST_EXPERTS, Experts
from .spec import FeedForward

ExpertCount = Annotated[int, Field(gt=0, le=MOST_EXPERTS)]


class Mixture(Architecture):
    synonyms = "num_experts", "num_local_experts", "n_routed_experts"

    num_experts_per_tok: ExpertCount = 8
    """With experts: how many each token is routed to. The default is the family's."""

    @abstractmethod
    def experts(self) -> Experts: ...

    def ffn(self, index: int) -> FeedForward:
        return self.experts()

    def routed(self, count: int, width: int, **others: Any) -> Experts:
        fields: Any = {"activation": self.hidden_act} | others
        return Experts(count=count, top_k=self.num_experts_per_tok, width=width, **fields)

    @model_validator(mode="after")
    def _has_enough_experts(self) -> Self:
        if self.num_experts_per_tok > (count := self.experts().count):
            raise ValueError(f"num_experts_per_tok={self.num_experts_per_tok} exceeds the {count} experts; lower it")
        if self.mlp_bias:
            raise ValueError(
                f"mlp_bias does not decide the biases of a {self.model_type}'s experts; set mlp_bias=false"
            )
        return self


class SoftmaxRouted(Mixture):
    router_aux_loss_coef: float = 0.001
    """Softmax routers: only copied into exports. Training uses `moe.aux_loss`, which has another scale."""


def renamed(given: dict[str, Any], alias: str, name: str) -> dict[str, Any]:
    """Transformers takes the number of experts under two names."""
    if alias not in given:
        return given
    if given.get(name, given[alias]) != given[alias]:
        raise ValueError(f"{name} and {alias} both give the number of experts, and they differ; remove one")
    return {name if key == alias else key: value for key, value in given.items()}
