"""Opens a job's data and weights on the login node with the job's own code, and fetches them from the hub."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ...models.hub import WEIGHT_FILES, locate
from ...parallel_state.errors import Refusal
from ..checkpoint import Checkpoint, glance_at
from ..checkpoint.files import CorruptCheckpoint, explained
from ..checkpoint.folder import CheckpointFolder, has_saved
from ..config.difference import check_same_file
from ..config.model import ModelConfig
from ..config.schema import Config
from ..data import open_samples, open_validation
from ..export.export import check_format
from ..export.peft import reads_base
from ..export.tokenizer import write_tokenizer
from ..export.weights import ExportedWeights
from ..job.report import say
from ..job.team import Team
from ..plan.estimate import changed
from ..storage import locations
from ..training.resume import Start
from ..training.run_folder import nothing_to_do
from ..watch.divergence import check_not_diverging
from ..weights.base import Base, check_init_exists, holds_adapters
from ..weights.base_identity import probe_base
from ..weights.source import ResumeSource
from .planned import PlannedCheckpoint


def check_inputs(config: Config, verb: str, fetch_weights: bool) -> Checkpoint | None:
    """Prints the job's notes on its data and weights, and fetches what it needs from the hub into the cache.

    For training, it returns the checkpoint that the run will end with.
    """
    source, planned, has_weights = None, None, has_saved(config.saves_in) and verb != "verify"
    if verb in ("train", "verify"):
        try:
            source = _find_source(config, resumes=verb == "train")
        finally:  # A job that waits for its checkpoint still has its data checked.
            if verb == "train":
                planned = _open_data(source or ResumeSource(config), config.slurm.ranks, say)
            else:
                open_validation(config, open_samples(config).sources)
    elif weights := config.eval.weights:
        has_weights = weights != "init"
        with explained(f"eval.weights={weights} cannot be read", "Check its permissions", Refusal):
            if has_weights and not locations.locate(weights).exists():
                raise Refusal(f"eval.weights={weights} does not exist. Give a run, a checkpoint, or `init`.")
    if config.lora.rank or not has_weights:  # A checkpoint of adapters lacks the base weights.
        model = config.model
        if config.lora.rank:
            model = (source.base if source else Base.of(config, glance_at)).model
        if _find_weights(model, fetch_weights) and source and source.adapters:
            probe_base(source.base, source.adapters)
    return planned


def check_stage(config: Config, earlier: Checkpoint | None, ranks: int, note: Callable[[str], None]) -> Checkpoint:
    """Checks a stage's start, and returns the checkpoint that it will end with. `earlier` is that of the one before."""
    if not earlier:
        return _open_data(_find_source(config, resumes=True) or ResumeSource(config), ranks, note)
    # The folder in model.init does not exist yet, so any path that does stands in for it.
    source = ResumeSource.find(changed(config, model={"init": os.devnull}), None, lambda _: earlier)
    if not holds_adapters(earlier):
        source.base.fill({})  # It reads nothing, and refuses tokens that cannot be added.
    return _open_data(replace(source, config=config), ranks, note)


def check_export(config: Config, format: str, tokenizer: str | None, fetch_weights: bool) -> None:
    """Checks an export. A checkpoint of format 1 needs its tokenizer fetched, and one of adapters their base."""
    checkpoint = glance_at(config.saves_in)
    check_same_file(config, checkpoint.config)
    check_format(format, checkpoint.path)
    check_not_diverging(checkpoint.state, checkpoint.path, config.saves_in)
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(checkpoint, Path(folder), say, tokenizer)
        if holds_adapters(checkpoint):
            adapters = ExportedWeights(checkpoint, torch.float32)
            base = Base.of(adapters.config, glance_at, adapters=checkpoint)
            if format != "peft" or reads_base(adapters, base, Path(folder)):
                _find_weights(base.model, fetch_weights)


def _open_data(source: ResumeSource, ranks: int, note: Callable[[str], None]) -> Checkpoint:
    config, start = source.config, Start(source)
    samples, validation, record = start.open(Team(), ranks, note)
    if start.done_steps >= config.last_step:
        note(f"warning: {nothing_to_do(config, start.done_steps)}")
    for line in start.notes(samples, validation):
        note(line)
    return PlannedCheckpoint(config, samples, start.timetable.samples_after(config.train.steps), record)


def _find_source(config: Config, resumes: bool) -> ResumeSource | None:
    """Returns what the job will resume or start from, checked against the config, or None if it is unreadable here."""
    folder, glance = CheckpointFolder(config.checkpoint_dir), partial(glance_at, check_sizes=True)
    try:
        own = folder.to_resume(config.checkpoint.rollback_to) if resumes else None
        return ResumeSource.find(config, own and glance(own), glance)
    except CorruptCheckpoint as error:
        raise Refusal(f"{error}. Restore it, or choose another; `ithaca checkpoints RUN_DIR` lists them.") from None
    except OSError as error:
        say(f"warning: the checkpoint cannot be read from this node, so only the job will check it: {error}")
        return None


def _find_weights(model: ModelConfig, fetch: bool) -> bool:
    """Returns whether the weights are on a disk now."""
    check_init_exists(model)
    if model.init != "pretrained":
        return True
    if not (fetch or os.path.isdir(model.hf or "")):
        return False
    if not any(locate(model.hf or "", WEIGHT_FILES, "model.hf").glob(WEIGHT_FILES[0])):
        raise Refusal(
            f"model.hf={model.hf} has no {WEIGHT_FILES[0]}. Give a folder that has, or set model.init=random."
        )
    return True
