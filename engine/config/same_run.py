"""Whether a config is that of the run that a folder holds."""

from typing import Any

from ...models.hub import unpinned
from ...parallel_state.errors import Refusal
from .difference import differences
from .schema import Config

# A requeued job may differ in these, since they say where and how it runs.
_PLACEMENT = ("parallel.", "memory.", "kernels.", "slurm.", "run.", "data.balance", "checkpoint.background")
_PLACEMENT += ("train.micro_batch", "train.dtype", "train.device", "train.compile", "train.deterministic")


def changed_keys(config: Config, stored: dict[str, Any]) -> list[str]:
    return [
        key
        for key, old, new in differences(stored, config.model_dump(mode="json"))
        if not key.startswith(_PLACEMENT) and old != unpinned(str(new))
        if (key, old) != ("checkpoint.every_minutes", None) and (key, new) != ("checkpoint.rollback_to", None)
    ]


def check_same_file(config: Config, stored: dict[str, Any]) -> None:
    """Files of one name share their default folder. Whoever names the folder means it."""
    old, new = stored.get("run", {}).get("named_after"), config.run.named_after
    if old and new and old != new and (keys := changed_keys(config, stored)):
        raise Refusal(
            f"{config.run.dir} holds the run of {old}, and {new} differs from it in {', '.join(keys)}. "
            f"Give it a run.dir of its own, or, if that run is meant, give run.dir={config.run.dir}."
        )
