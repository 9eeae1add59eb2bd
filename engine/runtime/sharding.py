"""FSDP2 over dp × ring × sp."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from ...models.decoder import Decoder
from ...parallel_state.collectives import all_gather, reduce_scatter
from ...parallel_state.manager import Group, ProcessGroupManager


def shard(model: Decoder, groups: ProcessGroupManager, dtype: torch.dtype, reshard: bool) -> None:
    """Shards a model on the meta device, and gives it uninitialised fp32 masters."""
    # Casting the inputs would round the rotary tables.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units = [(block, reshard) for block in model.layers.values()]
    if not model.tied:  # Tied weights stay with the root, which spans both of their uses.
        # The head's backward pass follows its forward pass at once.
        units += [
            (module, again) for module, again in [(model.embed_tokens, reshard), (model.lm_head, False)] if module
        ]
    for module, reshard_after_forward in [*units, (model, False)]:
        fully_shard(module, mesh=groups.fsdp_mesh, mp_policy=policy, reshard_after_forward=reshard_after_forward)
        unit = cast(FSDPModule, module)
        # The loss is already divided by the step's targets, so gradients are summed, never averaged.
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_unshard_in_backward(module is not model.embed_tokens)  # A lookup's gradient needs no weights.
        if groups.device.type == "cpu":
            unit.set_custom_all_gather(cast(Any, _AllGather()))
            unit.set_custom_reduce_scatter(cast(Any, _ReduceScatter()))
    model.to_empty(device=groups.device)


class _Collective:
    """FSDP's hook for collectives, which lets gloo use the faster ones in `collectives`."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        all_gather(input_tensor, Group.of(group), out=output_tensor).wait()


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        reduce_scatter(input_tensor, Group.of(group), out=output_tensor).wait()
