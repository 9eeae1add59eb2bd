"""Reads a checkpoint's config as the sections that say what its weights mean."""

import os
from pathlib import Path

from pydantic import ValidationError

from ...parallel_state.errors import Refusal
from ..checkpoint import Checkpoint
from ..config.model import ModelConfig
from ..config.schema import Config
from ..config.stored import value_at
from ..storage.locations import in_bucket


def stored_model(checkpoint: Checkpoint) -> tuple[ModelConfig, int]:
    """Returns the model of a checkpoint's config, and the seed of its random weights."""
    try:
        model = ModelConfig(**checkpoint.config["model"])
        model.hf = model.hf and _seen_from_here(model.hf, checkpoint)
        model.init = _seen_from_here(model.init, checkpoint)
        return model, int(checkpoint.config["train"]["seed"])
    except (ValidationError, LookupError, TypeError, ValueError):
        raise Refusal(f"{checkpoint.path} has no valid model in its config; choose another checkpoint.") from None


def run_config(checkpoint: Checkpoint) -> Config:
    """Returns the sections that say what a checkpoint's weights mean."""
    sections = {
        name: checkpoint.config[name] for name in ("model", "data", "train", "lora") if name in checkpoint.config
    }
    try:
        config = Config.model_validate(sections)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}"[:500]
        way_out = "" if "--plugin" in cause else ". Use the version of Ithaca that trained it"
        raise Refusal(f"the config of {checkpoint.path} cannot be read: {cause}{way_out}.") from None
    config.model = stored_model(checkpoint)[0]
    return config


def _seen_from_here(path: str, checkpoint: Checkpoint) -> str:
    """A relative path in a stored config began where its run was started, which `run.dir` gives away."""
    run_dir = checkpoint.config.get("run", {}).get("dir", os.sep)
    if path in ("random", "pretrained") or os.path.exists(path) or os.path.isabs(path) or os.path.isabs(run_dir):
        return path
    if in_bucket(path) or not isinstance(checkpoint.path, Path) or value_at(checkpoint.config, "checkpoint.dir"):
        return path
    beside = os.path.normpath(checkpoint.path.absolute().parent.parent / os.path.relpath(path, run_dir))
    return beside if os.path.exists(beside) else path
