"""The `lora` section."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
)

from ...models.adapters import Adapters, linear_name
from ...models.architecture import Architecture
from ...models.settings import Settings

# Stored configs list a Llama's linears as the default.
_STORED_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _as_typed(targets: Any) -> Any:
    """`q_proj,v_proj` without brackets arrives as one entry."""
    if not (isinstance(targets, list) and all(isinstance(entry, str) for entry in targets)):
        return targets
    return [name.strip() for entry in targets for name in entry.split(",")]


class LoraConfig(Settings):
    """Low-rank adapters on a frozen model."""

    rank: int = Field(default=0, ge=0, le=4096)
    """0 trains the whole model."""
    alpha: PositiveFloat = 16
    """An adapter's output is multiplied by `alpha / rank`."""
    targets: Annotated[list[str], BeforeValidator(_as_typed)] = Field(default=["all-linear"], min_length=1)
    """The linears of each block that get an adapter, such as `q_proj`. `all-linear` is PEFT's word for all."""
    quantize: Literal["none", "nf4"] = "none"
    """`nf4` keeps the blocks' frozen linears in 4 bits (QLoRA)."""

    @property
    def adapters(self) -> Adapters | None:
        if not self.rank:
            return None
        return Adapters(self.rank, self.alpha / self.rank, frozenset(self.targets), self.quantize == "nf4")

    def name_targets(self, model: Architecture) -> None:
        """Spells the targets as the model does, and writes `all-linear` out."""
        if not self.rank:
            self.targets = ["all-linear"] if self.targets in (_STORED_TARGETS, ["all"]) else self.targets
            return
        known = {name.lower(): name for name in map(linear_name, model.spec.linears)}
        given = [name.lower() for name in self.targets]
        given = list(known) if given in (["all"], ["all-linear"]) else given
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"lora.targets has {unknown[0][:100]!r}, which is not one of {', '.join(known.values())}")
        self.targets = [known[name] for name in given]
