import pytest
import torch

from ithaca.models import GatedMlp, Layer, Norm, Rope, SoftmaxAttention
from ithaca.models.mixers.softmax_inputs import queries_keys_values
from ithaca.models.ops.compiling import compiled
from ithaca.models.ops.linears import Linear, Ops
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
    own = dict(zip(["q_proj", "k_proj", "v_proj"], qkv, strict=True)) | {"q_norm": empty(64), "k_norm": empty(64)}
    attention = SoftmaxAttention(num_heads=14, kv_heads=2, head_dim=64, rope=Rope(64, 1e4), qk_norm=Norm(1e-6))
    layer, ops = Layer(mixer=attention, ffn=GatedMlp(width=8), norm=Norm(1e-6)), Ops(Group(4, 0, "tp"))
    with pytest.raises(Exception, match="scheduled"):
        compiled(queries_keys_values, collectives)(
            tokens, {"input_layernorm": empty(896), "self_attn": own}, layer, ops, ops
        )
    return numbers


def test_compiled_adapters_gather_in_the_order_written():
    """Left to itself the compiler swaps them at these sizes, and does not on a rank that has a second KV head."""
    [numbers] = run_ranks(1, scheduled_collectives, True)
    assert len(numbers) == 4 and numbers == sorted(numbers)
