"""The private parts of torch that the rehearsal leans on."""

import torch
import torch.distributed as dist

from ithaca.models.ops.matmuls import row_matmul
from ithaca.parallel_state import torch_private


def test_a_fake_world_has_any_size_and_sends_nothing():
    torch_private.start_fake_world(5, 64)
    try:
        dist.all_reduce(x := torch.ones(2))
        assert (dist.get_rank(), dist.get_world_size(), x.tolist()) == (5, 64, [1, 1])
    finally:
        dist.destroy_process_group()


def test_fake_tensors_have_sizes_without_memory():
    with torch_private.fake_tensors():
        assert torch.ones(2**45).untyped_storage().nbytes() == 2**47


def test_a_dispatch_mode_sees_scalars_being_read():
    class Seven(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return 7 if func is torch_private.read_scalar else func(*args, **(kwargs or {}))

    with Seven():
        assert torch.zeros((), dtype=torch.int64).item() == 7


def test_a_custom_operator_has_a_body_and_a_built_in_one_has_none():
    arguments = torch.ones(2, 3), torch.ones(4, 3), 0, 1, 0, "", False, False
    assert torch.equal(torch_private.body_of(torch.ops.ithaca.row_matmul.default)(*arguments), row_matmul(*arguments))
    assert torch_private.body_of(torch.ops.aten.mm.default) is None
