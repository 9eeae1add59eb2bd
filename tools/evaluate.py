"""`ithaca eval` scores the weights of a config, a run or a checkpoint."""

import json
from pathlib import Path

from ..engine.checkpoint.folder import find_checkpoints, has_saved
from ..engine.config.execution import ParallelConfig
from ..engine.config.load import load_config, load_pretrained
from ..engine.config.schema import Config
from ..engine.config.stored import saved_stages
from ..engine.storage.checkpoints import CHECKPOINTS, CONFIG, MANIFEST, step_of
from ..engine.storage.copies import local_copy
from ..engine.storage.locations import checked_location, in_bucket, lies_in, locate
from ..models.hub import HubId
from ..parallel_state.errors import Refusal
from .launch import launch, world_size
from .stages import one_stage


def evaluate(source: str, overrides: list[str], nproc: int | None, milestones: bool = False) -> None:
    ranks = world_size(nproc)
    if not milestones:
        launch("ithaca.engine.evaluation.evaluate:evaluate", resolved(source, overrides, ranks), nproc)
        return
    stages = [] if "run.stage" in typed_keys(overrides) else saved_stages(checked_location(source, "CONFIG"))
    configs = [resolved(each, overrides, ranks) for each in [*filter(has_saved, map(str, stages))] or [source]]
    configs = [config for config in configs if config.eval.tasks] or configs
    for config in configs:
        check_for_milestones(config)
    for config in configs:
        if launch("ithaca.engine.evaluation.evaluate:evaluate_milestones", config, nproc):
            return


def check_for_milestones(config: Config) -> None:
    if not config.eval.tasks:
        raise Refusal("--milestones needs eval.tasks. Name the tasks to score.")
    if (weights := config.eval.weights) and not (config.holds(weights) and step_of(locate(weights)) is None):
        raise Refusal(
            f"--milestones scores the checkpoints of {config.saves_in}, and not the weights {weights}. "
            "Give the run's folder as CONFIG, without eval.weights or model.init."
        )


def resolved(source: str, overrides: list[str], ranks: int) -> Config:
    """Loads the config. The weights are those of a typed `model.init`, else of a named folder, else of the run."""
    if _is_hugging_face_model(source):
        return load_pretrained(source, overrides)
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
    return {override.partition("=")[0].strip() for override in overrides}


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


def _on(ranks: int, file: Path, overrides: list[str]) -> Config:
    """An evaluation need not have as many ranks as the training had."""
    config = load_config(file, overrides)
    try:
        config.parallel.layout(ranks)
    except Refusal:
        plain = [f"parallel.{key}={json.dumps(value)}" for key, value in ParallelConfig().model_dump().items()]
        return load_config(file, plain + overrides)
    return config
