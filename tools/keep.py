"""`ithaca keep`: the last line of a batch script."""

import os
import signal
import sys

from ..engine.cluster.keeper import SIGNALS, Keeper
from ..engine.config.load import load_config
from ..parallel_state.errors import Refusal


def keep(source: str, words: list[str]) -> None:
    if "--" not in words[:-1]:
        raise Refusal(
            "the command is missing. Write: ithaca keep CONFIG [key=value ...] -- srun ithaca train CONFIG ..."
        )
    if not (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal():
        raise Refusal("`ithaca keep` runs in a Slurm job, and SLURM_JOB_ID is not set. Use sbatch or `ithaca submit`.")
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until the keeper has its handlers
    split = words.index("--")
    sys.exit(Keeper(load_config(source, words[:split]), job).run(words[split + 1 :]))
