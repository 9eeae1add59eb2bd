import shutil

import pytest
import torch.distributed as dist

from tests.ranks import run_ranks

from .helpers import save_steps


@pytest.fixture
def one_rank():
    """This process as a job of one rank."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def saved_run(tmp_path_factory):
    """Steps 1, 2 and 3, saved at tp2 × dp2. Not to be changed."""
    run = tmp_path_factory.mktemp("saved") / "run"
    run_ranks(4, save_steps, run, [1, 2, 3], {"tp": 2})
    return run


@pytest.fixture
def run(saved_run, tmp_path):
    return shutil.copytree(saved_run, tmp_path / "run")
