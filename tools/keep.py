"""`ithaca keep` is the last line of a batch script."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..engine.cluster.keeper import SIGNALS, Keeper
from ..engine.cluster.scoring_jobs import ScoringJobs
from ..engine.config.load import load_config_or_recipe
from ..engine.config.recipe import Recipe
from ..parallel_state.errors import Refusal


def keep(arguments: list[str], parse: Callable[[str, list[str]], dict[str, Any]]) -> None:
    """What stands before `--` is read as `ithaca train` reads it, since a template gives both the same."""
    if "--" not in arguments[:-1]:
        raise Refusal(
            "the command is missing. Write: ithaca keep CONFIG [key=value ...] -- srun ithaca train CONFIG ..."
        )
    if not (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal():
        raise Refusal("`ithaca keep` runs in a Slurm job, and SLURM_JOB_ID is not set. Use sbatch or `ithaca submit`.")
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # They wait until the keeper has its handlers.
    split = arguments.index("--")
    given = parse("train", arguments[:split])
    config, recipe = load_config_or_recipe(given["config"], given["overrides"] or []), None
    if isinstance(config, Recipe):
        config, recipe = config.stages[config.chosen[-1]], config
    run_dir = recipe.dir if recipe else config.run.dir
    runs = {name: recipe.stages[name] for name in recipe.chosen} if recipe else {"": config}
    scoring = ScoringJobs(Path(given["config"]), runs)
    keeper = Keeper(job, run_dir, config.slurm.max_restarts, config.checkpoint.every > 0, recipe, scoring)
    sys.exit(keeper.run(arguments[split + 1 :]))
