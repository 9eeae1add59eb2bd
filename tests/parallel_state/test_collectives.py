import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ithaca.parallel_state import Layout, ProcessGroupManager, collectives, torch_private
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def check_against_torch():
    group = ProcessGroupManager(Layout(sp=3, dp=2), CPU).sp
    part, whole = torch.arange(4.0).view(2, 2) + 10 * dist.get_rank(), torch.arange(12.0).view(6, 2) * dist.get_rank()
    gathered, summed = torch.empty(6, 2), torch.empty(2, 2)
    collectives.native_all_gather(gathered, part, group=group.process_group)
    collectives.native_reduce_scatter(summed, whole, group=group.process_group)
    assert torch.equal(collectives.all_gather(part, group).wait(), gathered)
    assert torch.equal(collectives.reduce_scatter(whole, group).wait(), summed)

    have, want = [range(4), range(4, 8), range(8, 10)], [range(5), range(5), range(5, 10)]
    rows = collectives.regroup(torch.tensor(have[group.rank]).float(), have, want, group)
    assert rows.tolist() == list(want[group.rank])
    assert collectives.regroup(rows, want, have, group).tolist() == [i * (1 + (i < 5)) for i in have[group.rank]]


def test_gloos_faster_collectives_equal_torchs():
    run_ranks(6, check_against_torch)


def test_overlapping_parts_are_summed_in_fp32():
    parts = [torch.tensor([value], dtype=torch.bfloat16) for value in (256, 1, 1)]
    assert collectives.assemble(parts, [range(1)] * 3, range(1), dim=0).item() == 258


def wait_alone(axis, folder):
    manager = ProcessGroupManager(Layout(tp=2, sp=2), CPU, timeout=timedelta(seconds=4))
    if manager.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 4000ms"):
            collectives.all_reduce(torch.ones(1), getattr(manager, axis))
        (folder / "done").touch()
    while not (folder / "done").exists():
        time.sleep(0.05)


@pytest.mark.parametrize("axis", ["tp", "sp"], ids=["of the mesh", "of our own"])
def test_subgroups_time_out(axis, tmp_path):
    run_ranks(4, wait_alone, axis, tmp_path)


def test_torchs_private_names():
    """The attention operators, the pytree functions and `group_named` are held by every parity test."""
    from torch._dynamo import config

    with config.patch(recompile_limit=8):  # An earlier test may have raised it.
        torch_private.allow_compiled_variants(64)
        assert config.recompile_limit == 64
    assert torch_private.cpp_compiler_found()
    with open("/proc/cpuinfo") as cpu:
        flags = set(cpu.read().split())
    assert torch_private.cpu_computes_bf16() == bool({"avx512_bf16", "amx_tile"} & flags)


def test_a_compiled_function_may_differentiate():
    def slope(x):
        return torch.autograd.grad(x.square().sum(), x)[0]

    torch_private.compile_through_autograd()
    x = torch.arange(3.0, requires_grad=True)
    assert torch.compile(slope, fullgraph=True, backend="aot_eager")(x).tolist() == [0, 2, 4]
