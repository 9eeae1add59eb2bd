"""Checks of a run's start that need only its config. They import no torch, so that a plan can make them too."""

import re
from collections.abc import Callable

from ...parallel_state.errors import Refusal
from ..storage.locations import Location, lies_in
from .data import DataConfig
from .model import ModelConfig
from .run import ProfileConfig
from .schema import Config


def check_init_lies_outside(config: Config) -> None:
    for key, place in ("run.dir", config.run.dir), ("checkpoint.dir", config.checkpoint.dir):
        if place and config.model.init_is_a_path and lies_in(config.model.init, place):
            raise Refusal(
                f"model.init={config.model.init} lies in {key}={place}. A new stage needs a {key} of its own; "
                "to go back within a run, use checkpoint.rollback_to."
            )


def check_checkpoint_dir_is_apart(checkpoint_dir: str | Location, run_dir: str | Location) -> None:
    if lies_in(run_dir, checkpoint_dir):
        raise Refusal(f"checkpoint.dir={checkpoint_dir} holds run.dir={run_dir}. Give it a folder of its own.")
    if inside := re.search(r"(^|/)(step-[0-9]{6,19})(/|$)", str(checkpoint_dir)):
        raise Refusal(
            f"checkpoint.dir={checkpoint_dir} is in a checkpoint, {inside[2]}, and would be pruned with it. To resume, "
            "name the folder that holds the checkpoints; to start from this one, give it as model.init."
        )


def check_init_is_chosen(model: ModelConfig, verb: str) -> None:
    """Whoever tunes or evaluates a published model means its weights, and the default is random ones."""
    if model.hf and "init" not in model.model_fields_set:
        raise Refusal(
            f"model.init is not set, so the weights would be random. To {verb} {model.hf}, set model.init=pretrained, "
            "or name a run. If random weights are meant, set model.init=random."
        )


def check_profile(
    settings: ProfileConfig, train_steps: int, done_steps: int, world_size: int, note: Callable[[str], None]
) -> None:
    steps, ranks, last = settings.steps, settings.ranks, max(settings.steps, default=0)
    if last > max(train_steps, done_steps):
        raise Refusal(f"profile.steps={steps} goes beyond train.steps={train_steps}. Choose earlier steps.")
    if last > done_steps and any(rank != "all" and rank >= world_size for rank in ranks):
        raise Refusal(f"profile.ranks={ranks}, but the last rank is {world_size - 1}. Choose lower ones.")
    if steps and last <= done_steps:
        note(f"profile.steps={steps} are past, so nothing is profiled")


def check_validation_has_no_weights(data: DataConfig) -> None:
    if weighted := [entry.data_name() for entry in data.valid if entry.weight is not None]:
        raise Refusal(f"data.valid: {weighted[0]} has a weight, but each source is validated by itself. Remove it.")
