"""One process imports Transformers' trainers, which takes seconds, and every test's ranks fork from it."""

import gc
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests import ranks


def preload(home):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=home, TOKENIZERS_PARALLELISM="false")
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=home)
    os.chdir(home)
    models = [f"transformers.models.{kind}.modeling_{kind}" for kind in ("qwen3", "granite", "gpt2")]
    for name in [
        "trl.trainer.sft_trainer",
        "peft",
        "deepspeed",
        *models,
    ]:  # Accelerate imports DeepSpeed if it is there
        if name != "deepspeed" or importlib.util.find_spec(name):
            importlib.import_module(name)
    gc.freeze()  # or each rank's first collection copies the whole heap
    ranks.FORK_SERVER = multiprocessing.get_context("fork")


def as_under_torchrun(function, *args):
    import torch.distributed as dist

    if dist.get_world_size() > 1:
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    else:
        dist.destroy_process_group()  # the reference is one plain process
        dist.barrier = lambda: None
    return function(*args)


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("home"))
    with ProcessPoolExecutor(1, ranks.FORK_SERVER, preload, [home]) as pool:
        yield lambda size, *call: pool.submit(ranks.run_ranks, size, as_under_torchrun, *call).result()
