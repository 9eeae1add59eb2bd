"""Chooses the weights that `ithaca eval` or `ithaca generate` uses, adapts the config to them, and loads them."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ...models.hub import unpinned
from ...parallel_state.errors import Failure, Refusal
from ..checkpoint import glance_at
from ..checkpoint.files import CorruptCheckpoint, explained
from ..checkpoint.folder import folder_of
from ..checkpoint.pins import pinned
from ..checkpoint.reader import open_together
from ..config.difference import check_same_file
from ..config.lora import LoraConfig
from ..config.schema import Config
from ..config.start_checks import check_init_is_chosen
from ..config.stored import value_at
from ..job.team import Team
from ..plan.estimate import changed
from ..runtime.sharded_model import ShardedModel
from ..storage.locations import Location, locate
from ..watch.divergence import divergence_warnings
from ..weights.base import holds_adapters
from ..weights.inheritance import Inherited, inherit
from ..weights.source import ResumeSource
from ..weights.stored_config import stored_model


@contextmanager
def weights_pinned(config: Config, team: Team, reader: str) -> Iterator[None]:
    """Keeps a job that trains meanwhile from pruning the weights, or the base of their adapters."""
    with ExitStack() as stack:
        for path in (config.eval.weights or config.saves_in, config.model.init) if team.rank == 0 else ():
            stack.enter_context(pinned(path, reader))
        yield


def for_its_weights(config: Config, team: Team) -> Inherited:
    """Returns the config with `eval.weights` set, and with the keys that those weights were trained with."""
    weights = config.eval.weights or team.lead(lambda: _default_weights(config))
    config = changed(config, eval={"weights": weights})
    if weights == "init":
        check_init_is_chosen(config.model, "use")
    elif not config.lora.rank and (adapters := team.lead(lambda: _adapters_of(weights))):
        config.lora = LoraConfig.model_validate(adapters.pop("lora"))
        config = changed(config, **adapters)
    return inherit(config, team, weights)


def _checkpoints_in(run: Location) -> list[Location]:
    with explained(f"{run} cannot be read", "Check its permissions.", Refusal):
        return list(folder_of(run).steps().values()) if run.is_dir() else []


def _default_weights(config: Config) -> str:
    run_dir = locate(config.saves_in)
    picked = config.model.init_is_a_path and config.holds(config.model.init)
    if picked or not _checkpoints_in(run_dir):
        return "init"
    with suppress(CorruptCheckpoint):  # Loading the weights says what is wrong.
        check_same_file(config, glance_at(run_dir).config)
    return config.saves_in


def _adapters_of(weights: str) -> dict[str, Any] | None:
    """Returns the keys that describe a checkpoint's adapters and their base, if it holds adapters."""
    with suppress(Refusal):  # Loading the weights says what is wrong.
        if holds_adapters(checkpoint := glance_at(weights)):
            model, seed = stored_model(checkpoint)
            base = model.model_dump(include={"init", "hf", "init_depth_scaling"})
            return {"lora": checkpoint.config["lora"], "model": base, "train": {"seed": seed}}
    return None


def load_weights(
    config: Config, model: ShardedModel, team: Team, note: Callable[[str], None], tries: int = 3
) -> ResumeSource:
    """If no pin could be written, a run may prune a checkpoint while it is read. There is a newer one then."""
    runs = [locate(path) for path in (config.eval.weights or config.saves_in, config.model.init)]
    before = team.lead(lambda: [str(path) for run in runs for path in _checkpoints_in(run)])
    try:
        source = _find_source(config, team, note)
        source.check_base(team)  # This also opens the base, which the ranks must do together.
        team.each(lambda: source.load_weights(model))
    except Failure:
        if tries == 1 or team.lead(lambda: all(locate(path).exists() for path in before)):
            raise
        return load_weights(config, model, team, note, tries - 1)
    return source


def _find_source(config: Config, team: Team, note: Callable[[str], None]) -> ResumeSource:
    weights = config.eval.weights
    own = None if weights in (None, "init") else open_together(weights, team, note)
    # Nothing is trained, so `model.init` may lie in `run.dir`, and nothing but the weights is carried on.
    reading = changed(config, run={"dir": os.devnull}, checkpoint={"dir": None}, model={"init_keep": []})
    way_out = f"To evaluate it with its own config, run: {shlex.join(['ithaca', 'eval', str(weights)])}"
    return ResumeSource.find(reading, own, lambda path: open_together(path, team, note), way_out)


def names_of(source: ResumeSource, own: Config) -> tuple[str, str]:
    """Returns one name of the weights for a folder, and one for messages."""
    config, checkpoint = source.config, source.checkpoint
    if checkpoint:
        path = checkpoint.path.resolve()
        run = path.parent if value_at(checkpoint.config, "checkpoint.dir") else path.parent.parent
        return path.name if own.holds(path) else f"{run.name}-{path.name}", str(checkpoint.path)
    if config.model.init == "random":
        return "random", f"RANDOM and untrained, from seed {config.train.seed}"
    named = unpinned(config.model.hf or "") if config.model.init == "pretrained" else config.model.init
    return locate(named).resolve().name, named


def weights_warnings(source: ResumeSource, run_dir: str, valid_share: float) -> Iterator[str]:
    if checkpoint := source.checkpoint:
        yield from divergence_warnings(checkpoint.state, checkpoint.path)
        held = checkpoint.config.get("data", {}).get("valid_share", 0)
        if held < valid_share:
            yield f"warning: these weights had data.valid_share={held}, so they may have seen what is held out now"
    elif source.config.model.init == "random":
        yield (
            f"warning: these weights are random, since model.init=random and no checkpoint of {run_dir} "
            "is used. Name a run's folder as CONFIG, or set model.init=pretrained."
        )
