"""What a start may do to a run's folder that has been used. It needs no torch, so `submit` checks the same."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...models.hub import unpinned
from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import replace_file
from ..config.difference import changed_keys, check_same_file
from ..config.dump import dump_config
from ..config.environment import store_environment
from ..config.load import load_config
from ..config.schema import Config
from ..config.stored import stage_folders, value_at
from ..storage.checkpoints import CONFIG
from ..storage.locations import exists, lies_in
from ..watch.metrics_file import NAME as METRICS
from .checkpoint_dir import check_place


def check_start(config: Config, stored: dict[str, Any] | None, step: int) -> None:
    """`stored` and `step` are the config and step of the checkpoint that it resumes; without one, None and 0."""
    if stage_folders(Path(config.run.dir)):
        raise Refusal(
            f"run.dir={config.run.dir} holds the stages of a recipe, and this config has none. Choose another "
            f"run.dir, or go on with the recipe: ithaca train {Path(config.run.dir, CONFIG)}"
        )
    check_place(config, stored)
    if earlier := stored or _trained_config(Path(config.run.dir)):
        check_same_file(config, earlier)
    if not stored:
        return
    _check_same_weights(config, stored)
    if step < config.last_step:
        return
    if keys := changed_keys(config, stored):
        limit = _limit(config, step)
        ways_out = f"Raise {limit} to go on with the change, or choose another run.dir for a new run."
        if "checkpoint.rollback_to" in keys:
            ways_out += " `ithaca export` and `ithaca eval` take any checkpoint's folder, without a rollback."
        raise Refusal(
            f"{config.run.dir} is at step {step}, so this start would train nothing, and its change of "
            f"{', '.join(keys)} would have no effect. {ways_out}"
        )


def nothing_to_do(config: Config, step: int) -> str:
    places = "run.dir and checkpoint.dir" if config.checkpoint.dir else "run.dir"
    ways_out = f"Raise {_limit(config, step)} to go on, or choose another {places}."
    return f"Nothing to do: {config.run.dir} is at step {step}. {ways_out}"


def _limit(config: Config, step: int) -> str:
    return "run.stop_at_step" if step < config.train.steps else "train.tokens" if config.train.tokens else "train.steps"


def keep_beginnings(config: Config, stored: dict[str, Any]) -> None:
    """A resume need not repeat the file and the weights that the run began with, so it carries them forward."""
    config.run.named_after = config.run.named_after or stored.get("run", {}).get("named_after")
    model, init = config.model, stored.get("model", {}).get("init", "random")
    if model.init == "random" and not config.lora.rank and (model.hf or init != "pretrained"):
        model.init = init


def write_config(config: Config, replace: bool) -> None:
    """Writes `config.yaml`. Without `replace`, one that is there stays."""
    path = Path(config.run.dir, CONFIG)
    if replace or not path.exists():
        write_in_run_dir(path, dump_config(store_environment(config)))


def write_in_run_dir(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, text)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}. Make room there, or choose another run.dir.") from None


def _trained_config(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, Refusal):
        if (folder / METRICS).stat().st_size:
            return load_config(folder / CONFIG).model_dump(mode="json")
    return None


def _check_same_weights(config: Config, stored: dict[str, Any]) -> None:
    """A resume would ignore other first weights. The base of adapters is checked by its values."""
    old, new = stored.get("model", {}), config.model
    if config.lora.rank or new.init == "random":
        return
    key = "hf" if old.get("init") == new.init == "pretrained" else "init"
    before, after = unpinned(str(old.get(key))), unpinned(str(getattr(new, key)))
    old_dir = value_at(stored, "checkpoint.dir") or value_at(stored, "run.dir") or config.saves_in
    if key == "init" and os.path.relpath(before, old_dir) == os.path.relpath(after, config.saves_in):
        return  # The run was copied together with the one before it, as the stages of a recipe are.
    if exists(before) and exists(after):
        differs = not (lies_in(before, after) or lies_in(after, before))
    elif key == "hf":  # A hub id and a folder may be the same model, and a folder may have moved.
        differs = before != after and not (os.path.exists(before) or os.path.exists(after) or os.path.isabs(before))
    else:
        differs = before != after and (before in ("random", "pretrained") or after == "pretrained")
    if differs:
        raise Refusal(
            f"{config.run.dir} holds a run that began with model.{key}={before}, so "
            f"model.{key}={after} would have no effect. Set it back to resume, or choose another run.dir."
        )
