"""`ithaca doctor` checks and measures the machines, with or without a config."""

import os
import tempfile
from pathlib import Path

from ..engine.config.load import load_config
from ..engine.doctor.nccl_log import logging_variables
from .launch import launch

# Without a CONFIG, the model is one that fits any layout and has the usual head size.
ANY_MODEL = (
    *("model.num_attention_heads=64", "model.head_dim=128", "model.hidden_size=8192", "model.intermediate_size=8192"),
    *("model.num_hidden_layers=128", "model.vocab_size=32768"),
)


def doctor(arguments: list[str], nproc: int | None, output: Path | None = None) -> None:
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):
        config = load_config(arguments[0], arguments[1:])
    else:
        own_model = any(argument.startswith("model.hf=") for argument in arguments)
        config = load_config("tiny", [*(() if own_model else ANY_MODEL), *arguments])
    with tempfile.TemporaryDirectory(prefix="ithaca-doctor-") as folder:
        os.environ.update(logging_variables(os.environ, folder))
        launch("ithaca.engine.doctor.examine:examine", config, nproc, arguments=(output,))
