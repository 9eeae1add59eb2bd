"""Parameters that carry their tensor-parallel layout, and the plain tensors that the layers compute on."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..parallel_state.layout import chunks
from ..parallel_state.manager import ProcessGroupManager


def tp_parameter(shape: tuple[int, ...], split_dim: int | None, groups: ProcessGroupManager) -> nn.Parameter:
    """A parameter on the meta device in its full, unpadded shape, split over tp along `split_dim` or replicated."""
    whole = torch.empty(shape, device="meta")
    if groups.tp.size == 1:
        return nn.Parameter(whole)
    local_shape = list(shape)
    if split_dim is not None:
        local_shape[split_dim] = len(chunks(range(shape[split_dim]), groups.tp.size)[groups.tp.rank])
    placement = Replicate() if split_dim is None else Shard(split_dim)
    shard = whole.new_empty(local_shape)
    return nn.Parameter(
        DTensor.from_local(shard, groups.mesh["tp"], [placement], shape=whole.shape, stride=whole.stride())
    )


def local(tensor: Tensor) -> Tensor:
    """This rank's shard.

    The gradient of a parameter replicated over tp comes back marked as replicated, although each rank holds only its
    own tokens' share. That keeps FSDP from summing it in bf16; the engine sums it once a step, in fp32.
    """
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def tp_split_dim(parameter: Tensor) -> int | None:
    """The dimension along which a parameter is split over tp, before or after FSDP has sharded it further."""
    if not isinstance(parameter, DTensor) or "tp" not in (parameter.device_mesh.mesh_dim_names or ()):
        return None
    placement = parameter.placements[-1]
    return placement.dim if isinstance(placement, Shard) else None
