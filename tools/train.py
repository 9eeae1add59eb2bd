"""`ithaca train` checks a config and launches its ranks."""

import signal
from functools import partial

from ..engine.checkpoint.holder import note_error
from ..engine.config.load import load_config
from ..engine.watch.loggers import check_loggers
from .launch import launch


def train(source: str, overrides: list[str], nproc: int | None) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # Slurm's warning waits until `launch` can pass it on.
    config = load_config(source, overrides)
    check_loggers(config.log)
    launch("ithaca.engine.cluster.health:check_and_train", config, nproc, partial(note_error, config.run.dir))
