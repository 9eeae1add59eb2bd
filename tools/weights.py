"""Finds the config and the weights that `ithaca eval` or `ithaca generate` is given on the command line."""

import difflib
import json
import os
from pathlib import Path

from ..engine.checkpoint.folder import find_checkpoints, has_saved
from ..engine.config.execution import ParallelConfig
from ..engine.config.load import load_config, load_pretrained
from ..engine.config.presets import preset_names
from ..engine.config.schema import Config
from ..engine.config.stored import saved_stages
from ..engine.storage.checkpoints import CHECKPOINTS, CONFIG, MANIFEST
from ..engine.storage.copies import local_copy
from ..engine.storage.locations import checked_location, in_bucket, lies_in
from ..models.hub import HubId
from ..parallel_state.errors import Refusal
from .stages import key_of, one_stage


def resolved(source: str, overrides: list[str], ranks: int) -> Config:
    """Loads the config. The weights are those of a typed `model.init`, else of a named folder, else of the run."""
    if _is_hugging_face_model(source):
        return load_pretrained(source, overrides)
    _check_names_weights(source)
    source, overrides = one_stage(source, overrides)
    folder, typed = Path(source).expanduser(), typed_keys(overrides)
    if (folder / CONFIG).is_file():
        config, weights = _on(ranks, folder / CONFIG, overrides), str(folder)
        if "run.dir" not in typed and not (config.checkpoint.dir and lies_in(folder, config.checkpoint.dir)):
            in_a_run = (folder / MANIFEST).exists() and folder.resolve().parent.name == CHECKPOINTS
            config.run.dir = str(folder.resolve().parents[1] if in_a_run else folder)  # The run may have moved.
    elif in_bucket(source) or has_saved(source):  # It has checkpoints, and their run's folder may be lost.
        newest = find_checkpoints(place := checked_location(source, "CONFIG"))[-1]
        config, weights = _on(ranks, local_copy(newest, [CONFIG]) / CONFIG, overrides), str(place)
    elif folder.parent.name == CHECKPOINTS and (saved := sorted(folder.parent.glob("step-*"))):
        newest = ", ".join(path.name for path in saved[-5:])
        raise Refusal(f"{source} is no checkpoint. Name one of {folder.parent}, whose newest are {newest}.")
    else:
        config, weights = load_config(source, overrides), None
    if "eval.weights" not in typed:
        config.eval.weights = "init" if "model.init" in typed else weights or config.eval.weights
    return config


def typed_keys(overrides: list[str]) -> set[str]:
    return set(map(key_of, overrides))


def _is_hugging_face_model(source: str) -> bool:
    """`org/model` is a hub id, unless a folder `org` is here: then it is more likely a mistyped run."""
    folder, hub_id = Path(source).expanduser(), HubId.parse(source)
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise Refusal(
            f"{source} holds PEFT adapters, which Ithaca writes but does not read. Name the run that trained them, "
            "or a model into which they are merged."
        )
    if hub_id and "/" in hub_id.repo:
        return not folder.parent.is_dir() and folder.suffix not in (".yaml", ".yml")
    return (folder / "config.json").is_file() and not (folder / CONFIG).is_file()


def _check_names_weights(source: str) -> None:
    """Refuses a near miss, which the reader of configs would tell only of files and presets."""
    path = Path(os.path.expanduser(source))
    if path.suffix in (".safetensors", ".json") and os.path.isfile(path.with_name("config.json")):
        raise Refusal(f"{source} is one file of a Hugging Face model. Name its folder, {path.parent}.")
    if os.path.isfile(path) or os.path.isfile(path / CONFIG) or source.lower() in preset_names() or in_bucket(source):
        return
    is_folder = os.path.isdir(path)
    runs = sorted(str(file.parent) for file in (path if is_folder else path.parent).glob(f"*/{CONFIG}"))
    if is_folder and runs and not (has_saved(source) or saved_stages(path)):
        raise Refusal(f"{source} is a folder of runs. Name one, such as {runs[0]}.")
    if not is_folder and path.parent.name != CHECKPOINTS and (near := difflib.get_close_matches(str(path), runs, 1)):
        raise Refusal(f"there is no run or file {source}. Did you mean {near[0]}?")


def _on(ranks: int, file: Path, overrides: list[str]) -> Config:
    """An evaluation need not have as many ranks as the training had."""
    config = load_config(file, overrides)
    try:
        config.parallel.layout(ranks)
    except Refusal:
        plain = [f"parallel.{key}={json.dumps(value)}" for key, value in ParallelConfig().model_dump().items()]
        return load_config(file, plain + overrides)
    return config
