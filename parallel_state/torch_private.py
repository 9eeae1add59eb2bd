"""Every call into torch that has no public name. Each has a test, so that a torch upgrade fails here first."""

from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils import _pytree

_aten = cast(Any, torch.ops.aten)

# The public attention functions hide the log-sum-exp, or give no backward that accepts it.
cpu_flash_forward = _aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash_forward = _aten._flash_attention_forward
cuda_flash_backward = _aten._flash_attention_backward

tree_flatten, tree_unflatten, tree_map_only = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_map_only


def group_named(name: str) -> dist.ProcessGroup:
    return distributed_c10d._resolve_process_group(cast(Any, name))


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """A `DeviceMesh` gives its groups the backend's default timeout, whatever the world's is."""
    if dist.get_backend(group) != "fake":
        distributed_c10d._set_pg_timeout(timeout, group)


def cpu_computes_bf16() -> bool:
    """Without these instructions bf16 is emulated, and far slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def allow_compiled_variants(count: int) -> None:
    """One function is compiled for each shape of tile and of head group; torch gives up after eight."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, count)


def cpp_compiler_found() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False
