"""No rank depends on an index or cache that another one wrote."""

import os
import tempfile

import torch.distributed as dist

from ithaca.engine.data import open_samples
from tests.ranks import run_ranks

from .helpers import config, numbered


def samples_with_folders_of_its_own(scratch, configs):
    own = scratch / f"rank{dist.get_rank()}"
    own.mkdir()
    os.chdir(own)
    os.environ.update(HOME=str(own), XDG_CACHE_HOME=str(own))
    tempfile.tempdir = str(own)
    return [[samples[i].tokens.tolist() for i in range(30)] for samples in map(open_samples, configs)]


def test_ranks_that_share_only_read_only_data_agree_in_every_order(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    numbered(data / "a", range(2, 20))
    numbered(data / "b", range(2, 30), base=1000)
    blend = [(data / "a", 1), (data / "b", 3)]
    configs = [config(blend, shuffle=True, **order) for order in ({}, {"pack": True}, {"megatron_order": True})]
    for each in configs:
        each.train.steps = 5
    before = {path: path.stat().st_mtime_ns for path in data.iterdir()}
    for path in (*before, data):
        path.chmod(0o555)

    first, second = run_ranks(2, samples_with_folders_of_its_own, tmp_path, configs)

    assert first == second
    assert {path: path.stat().st_mtime_ns for path in data.iterdir()} == before  # root may write in spite of the mode
