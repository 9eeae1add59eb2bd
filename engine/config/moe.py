"""The `moe` section."""

from collections.abc import Iterator
from typing import Literal

from pydantic import NonNegativeFloat

from ...models.architecture import Architecture
from ...models.ffn.experts import Balance, experts_in
from ...models.settings import Settings


class MoeConfig(Settings):
    """Load balancing for [experts](experts.md). 0 turns a term off."""

    aux_loss: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of each layer's balance loss, which is 1 at an even load. `auto` is the family's; with adapters, 0."""
    aux_scope: Literal["sequence", "step"] = "sequence"
    """Whether the balance loss measures the load in each sequence, or over the whole previous step."""
    bias_rate: NonNegativeFloat | Literal["auto"] = "auto"
    """How far a routing bias moves in a step, towards an even load. `auto` is the family's; with adapters, 0."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of each router's mean squared log-sum-exp."""

    def resolved(self, model: Architecture, frozen: bool) -> Balance:
        """Adapters leave the routers `frozen`."""
        family = model.default_balance if experts_in(model.spec) and not frozen else Balance()
        return family._replace(**{key: value for key, value in self if value != "auto"})

    def problems(self, model: Architecture, frozen: bool) -> Iterator[tuple[str, str]]:
        """Yields each key that cannot work, and why."""
        experts, balance = experts_in(model.spec).values(), self.resolved(model, frozen)
        if not experts:
            asking = (key for key, value in self if value not in (0, type(self).model_fields[key].default))
            yield from ((key, f"has no effect, since this {model.model_type} has no experts") for key in asking)
        if balance.bias_rate and not any(each.has_bias for each in experts):
            yield "bias_rate", f"has no effect, since a {model.model_type} has no routing bias and uses moe.aux_loss"
        if balance.bias_rate and frozen:
            yield "bias_rate", "would change the routing bias, which lora.rank leaves frozen"
        if balance.aux_scope == "step" and not balance.aux_loss:
            yield "aux_scope", "has no effect while moe.aux_loss is 0"
