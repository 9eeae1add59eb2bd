"""The rehearsal on a real GPU, which is also the first check of the planner's figures for CUDA's kernels."""

import pytest
import torch

from benchmarks.planner import planned
from ithaca.engine.diagnostics.rehearsal import Measurement, rehearse

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")]


@pytest.mark.parametrize(
    "overrides",
    [
        "memory.mode=fastest data.seq_len=8K train.compile=false",
        "memory.mode=fastest data.seq_len=32K parallel.tp=2 parallel.sp=2",
        "memory.mode=lean data.seq_len=128K parallel.sp=2 parallel.ring=2",
        "memory.mode=smallest data.seq_len=128K parallel.sp=4",
        "memory.mode=lean data.seq_len=8K parallel.pp=4",
    ],
)
def test_one_gpu_plays_a_rank_of_eight(overrides):
    plan = planned("llama3.2-1b", f"model.num_hidden_layers=8 {overrides}", 8)
    found = rehearse(plan)
    assert isinstance(found, Measurement)
    assert found.device == torch.cuda.get_device_name()
    assert plan.peak.bytes == pytest.approx(found.peak_memory_bytes, rel=0.1)
