import pytest
import torch

from ithaca.models.layers import Arithmetic, Linear
from ithaca.models.ops.compiling import compiled
from ithaca.models.regions import BeforeWeights, before_attention
from ithaca.parallel_state.manager import Group
from tests.ranks import run_ranks


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def scheduled_collectives(collectives):
    """Their numbers in the graph, in the order in which they would run. It stops before any code is generated."""
    from torch._inductor.scheduler import Scheduler

    numbers = []

    def stop(scheduler):
        ours = [node for node in scheduler.nodes if "ithaca" in str(getattr(node.node, "op_overload", ""))]
        numbers.extend(int(node.get_name().removeprefix("op")) for node in ours)
        raise RuntimeError("scheduled")

    Scheduler.codegen = stop
    qkv = [Linear(empty(rows, 896), None, empty(64, 896), empty(rows, 64)) for rows in (256, 64, 64)]
    tokens = [empty(256, 896).requires_grad_(), *torch.empty(2, 1024, 1, 32)]
    weights = BeforeWeights(empty(896), *qkv, empty(64), empty(64))
    with pytest.raises(Exception, match="scheduled"):
        compiled(before_attention, collectives)(tokens, weights, ops=Arithmetic(Group(4, 0, "tp")))
    return numbers


def test_compiled_adapters_gather_in_the_order_written():
    """Left to itself the compiler swaps them at these sizes, and does not on a rank that has a second KV head."""
    [numbers] = run_ranks(1, scheduled_collectives, True)
    assert len(numbers) == 4 and numbers == sorted(numbers)
