"""`ithaca eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..parallel_state.errors import Refusal
from .arguments import Nproc, Overrides

if TYPE_CHECKING:
    from ..engine.config.schema import Config

Source = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, a preset's name, or a run's or a checkpoint's folder.")
]


def evaluate(config: Source, overrides: Overrides = None, nproc: Nproc = None) -> None:
    """Measure loss and perplexity, loss by position, and passkey retrieval."""
    from .launch import launch, world_size

    launch("ithaca.engine.evaluation.evaluate:evaluate", settled(config, overrides or [], world_size(nproc)), nproc)


def settled(source: str, overrides: list[str], ranks: int) -> "Config":
    """What is typed says which weights are meant: `model.init`, then a folder, and only then the config's run."""
    import json

    from ..engine.checkpoint.manifest import MANIFEST
    from ..engine.config.load import load_config
    from ..engine.config.schema import ParallelConfig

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
        except Refusal:  # the layout that trained it is no reason to need as many ranks
            plain = [f"parallel.{key}={json.dumps(value)}" for key, value in ParallelConfig().model_dump().items()]
            config = load_config(folder / "config.yaml", plain + overrides)
        if "run.dir" not in typed:  # it may have moved
            in_a_run = (folder / MANIFEST).exists() and folder.resolve().parent.name == "checkpoints"
            config.run.dir = str(folder.resolve().parents[1] if in_a_run else folder)
        if "eval.weights" not in typed:
            config.eval.weights = str(folder)
    if "model.init" in typed and "eval.weights" not in typed:
        config.eval.weights = "init"
    return config
