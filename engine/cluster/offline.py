"""The checks of `ithaca submit` that need no Slurm, torch, data or weights. A plan makes them, on any machine."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...parallel_state.errors import Refusal
from ..config import start_checks
from ..config.environment import Environment
from ..config.schema import Config
from ..data.megatron_order import check_megatron_order
from ..data.samples import check_entries
from ..evaluation.milestones import check_milestones
from ..plan.estimate import Plan
from ..storage.checkpoints import newest_first
from . import preflight
from .script import Request, render


def check_job(config: Config, ranks: int) -> None:
    """Makes the checks that hold for every layout."""
    preflight.check_own_gpus(config)
    _check_start(config, ranks)
    _check_script(config)


def check_plan(plan: Plan) -> None:
    """Makes the checks that `submit --force` passes over."""
    preflight.check_memory(plan)
    preflight.check_time_to_save(plan)


def verdict(plan: Plan, opened_inputs: bool = False) -> dict[str, Any]:
    """Returns, for a plan's JSON, the message with which `submit` would refuse it, and what was not checked."""
    nodes = "the nodes' GPUs and memory" if plan.config.slurm.hardware == "auto" else "the nodes' memory"
    inputs = [] if opened_inputs else _unopened_inputs(plan.config)
    found: dict[str, Any] = {"refusal": None, "not_checked": [*inputs, nodes]}
    try:
        check_plan(plan)
    except Refusal as error:
        found["refusal"] = str(error)
    return found


def _check_start(config: Config, ranks: int) -> None:
    """Makes the checks of a start that follow from the config. What `submit` finds by opening files comes on top."""
    data = config.data
    start_checks.check_init_lies_outside(config)
    if config.checkpoint.dir:
        start_checks.check_checkpoint_dir_is_apart(config.checkpoint_dir, config.run.dir)
    if data.train:  # A job is often planned before it has data.
        check_entries(data)
    if data.megatron_order:
        check_megatron_order(data, config.train.seed)
    if not newest_first(config.checkpoint_dir):  # For a resume, these two depend on its checkpoint.
        if config.lora.rank:
            start_checks.check_init_is_chosen(config.model, "tune")
        start_checks.check_profile(config.profile, config.train.steps, 0, ranks, note=lambda _: None)
    start_checks.check_validation_has_no_weights(data)
    check_milestones(config, note=lambda _: None)
    if config.eval.milestones == "chained":
        preflight.for_scoring(config)


def _check_script(config: Config) -> None:
    """Renders the batch script, which refuses what Slurm or a container could not be told."""
    run_dir, slurm = Path(os.path.abspath(config.run.dir)), config.slurm
    environment = Environment({}, None) if _lacks_environment_file(config) else Environment.of(slurm, config.run.dir)
    request = Request(
        verb="train",
        arguments=[],
        run_dir=run_dir,
        gpus=True,
        after=None,
        offline=False,
        paths=preflight.paths_of(config),
        pins=[],
        plugins=[],
    )
    render(request, slurm, environment)


def _unopened_inputs(config: Config) -> list[str]:
    """Lists what `submit` also checks, on the machine from which the job is submitted."""
    model, slurm = config.model, config.slurm
    found = {
        "the data and its tokenizer" if config.data.train else "the data (data.train is not set)": True,
        f"the weights of model.init={model.init}": model.init != "random",
        "the tasks of eval.tasks": bool(config.eval.milestones),
        f"what run.dir{' and checkpoint.dir hold' if config.checkpoint.dir else ' holds'}": True,
        f"slurm.environment_file={slurm.environment_file}, which is not here": _lacks_environment_file(config),
        "the installed packages (one that the config needs is missing here)": not _has_packages(config),
    }
    return [what for what, applies in found.items() if applies]


def _lacks_environment_file(config: Config) -> bool:
    file = config.slurm.environment_file
    return bool(file) and not os.path.exists(os.path.expanduser(file))


def _has_packages(config: Config) -> bool:
    with suppress(Refusal):
        preflight.check_packages(config, trains=True)
        return True
    return False
