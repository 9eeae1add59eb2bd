"""Which weights `ithaca eval` measures, and the config as it holds for them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Refusal
from ..checkpoint import glance_at
from ..checkpoint.files import CorruptCheckpoint
from ..checkpoint.folder import folder_of
from ..checkpoint.team import Team
from ..config.same_run import check_same_file
from ..config.schema import Config, LoraConfig
from ..plan.estimate import changed
from ..weights.base import check_init_is_chosen, holds_adapters, stored_model
from ..weights.inheritance import Inherited, inherit


def for_its_weights(config: Config, team: Team) -> Inherited:
    """In the result, `eval.weights` is set."""
    weights = config.eval.weights or team.lead(lambda: _default_weights(config))
    config = changed(config, eval={"weights": weights})
    if weights == "init":
        check_init_is_chosen(config.model, "evaluate")
    elif adapters := team.lead(lambda: _adapters_of(weights, config)):
        config.lora = LoraConfig.model_validate(adapters.pop("lora"))
        config = changed(config, **adapters)
    return inherit(config, team, weights)


def checkpoints_in(run: Path) -> list[Path]:
    try:
        return list(folder_of(run).steps().values()) if run.is_dir() else []
    except OSError as error:
        raise Refusal(f"{run} cannot be read: {error.strerror}. Check its permissions.") from None


def _default_weights(config: Config) -> str:
    init, run_dir = config.model.init, Path(config.run.dir)
    picked = config.model.init_is_a_path and Path(init).resolve().is_relative_to(run_dir.resolve())
    if picked or not checkpoints_in(run_dir):
        return "init"
    with suppress(CorruptCheckpoint):  # Loading the weights says what is wrong.
        check_same_file(config, glance_at(run_dir).config)
    return config.run.dir


def _adapters_of(weights: str, config: Config) -> dict[str, Any] | None:
    """The keys that describe a checkpoint's adapters and their base, unless the config describes its own."""
    with suppress(Refusal):  # loading the weights says what is wrong
        if not config.lora.rank and holds_adapters(checkpoint := glance_at(weights)):
            model, seed = stored_model(checkpoint)
            base = model.model_dump(include={"init", "hf", "init_depth_scaling"})
            return {"lora": checkpoint.config["lora"], "model": base, "train": {"seed": seed}}
    return None
