"""Jobs on NCCL ranks, which share the GPUs where there are too few."""

import contextlib
import io

import torch

from ithaca.engine.diagnostics.verify import verify
from ithaca.engine.job.job import Job
from ithaca.engine.training.loop import train
from tests.engine.runs import run_config
from tests.ranks import run_ranks

MODEL = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
TUNED = {"device": "cuda", "dtype": "bf16", "compile": True}


def rank_main(program, config):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        program(config, Job(torch.device("cuda", torch.cuda.current_device())))
    return output.getvalue()


def on_gpus(ranks, program, config):
    """What rank 0 printed."""
    config.run.share_gpus = ranks > torch.cuda.device_count()
    return run_ranks(ranks, rank_main, program, config, backend="nccl")[0]


def run(folder, name, ranks=1, **sections):
    return on_gpus(ranks, train, run_config(folder, name, **sections))


def verified(folder, ranks, **sections):
    return on_gpus(ranks, verify, run_config(folder, "run", **sections))
