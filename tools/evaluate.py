"""`ithaca eval` scores the weights of a config, a run or a checkpoint."""

import json
from pathlib import Path

from ..engine.checkpoint.manifest import MANIFEST
from ..engine.config.load import load_config
from ..engine.config.schema import Config, ParallelConfig
from ..parallel_state.errors import Refusal
from .launch import launch, world_size
from .stages import one_stage


def evaluate(source: str, overrides: list[str], nproc: int | None) -> None:
    launch("ithaca.engine.evaluation.evaluate:evaluate", resolved(source, overrides, world_size(nproc)), nproc)


def resolved(source: str, overrides: list[str], ranks: int) -> Config:
    """Loads the config. The weights are those of a typed `model.init`, else of a named folder, else of the run."""
    source, overrides = one_stage(source, overrides)
    folder, typed = Path(source).expanduser(), {override.partition("=")[0].strip() for override in overrides}
    if not (folder / "config.yaml").is_file():
        if folder.parent.name == "checkpoints" and (saved := sorted(folder.parent.glob("step-*"))):
            newest = ", ".join(path.name for path in saved[-5:])
            raise Refusal(f"{source} is no checkpoint. Name one of {folder.parent}, whose newest are {newest}.")
        config = load_config(source, overrides)
    else:
        config = load_config(folder / "config.yaml", overrides)
        try:
            config.parallel.layout(ranks)
        except Refusal:  # An evaluation need not have as many ranks as the training had.
            plain = [f"parallel.{key}={json.dumps(value)}" for key, value in ParallelConfig().model_dump().items()]
            config = load_config(folder / "config.yaml", plain + overrides)
        if "run.dir" not in typed:  # The run may have moved.
            in_a_run = (folder / MANIFEST).exists() and folder.resolve().parent.name == "checkpoints"
            config.run.dir = str(folder.resolve().parents[1] if in_a_run else folder)
        if "eval.weights" not in typed:
            config.eval.weights = str(folder)
    if "model.init" in typed and "eval.weights" not in typed:
        config.eval.weights = "init"
    return config
