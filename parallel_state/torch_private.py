"""Every call into torch that has no public name. Each has a test, so that a torch upgrade fails here first."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._library import custom_ops
from torch.distributed import distributed_c10d
from torch.utils import _python_dispatch, _pytree

_aten = cast(Any, torch.ops.aten)

# The public attention functions hide the log-sum-exp, or give no backward that accepts it.
cpu_flash_forward = _aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash_forward = _aten._flash_attention_forward
cuda_flash_backward = _aten._flash_attention_backward
cudnn_forward = _aten._scaled_dot_product_cudnn_attention
cudnn_backward = _aten._scaled_dot_product_cudnn_attention_backward

# The public FP8 matmul cannot write into a given tensor.
scaled_mm = cast(Any, torch)._scaled_mm
scaled_grouped_mm = cast(Any, torch)._scaled_grouped_mm

tree_flatten, tree_unflatten, tree_map_only = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_map_only

# A dispatch mode sees every operator, in the backward pass too. `read_scalar` is the one behind `Tensor.item`.
DispatchMode, read_scalar = _python_dispatch.TorchDispatchMode, _aten._local_scalar_dense.default

# What pytorch.org/memory_viz reads. torch documents both, under these names.
record_cuda_memory, dump_cuda_memory = torch.cuda.memory._record_memory_history, torch.cuda.memory._dump_snapshot


def onednn_matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The public matmul gives fp32 to MKL, which leaves AVX-512 unused on AMD's processors."""
    return cast(Any, torch.ops.mkldnn)._linear_pointwise(left, right.T, None, "none", [], "")


def group_named(name: str) -> dist.ProcessGroup:
    return distributed_c10d._resolve_process_group(cast(Any, name))


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """A `DeviceMesh` gives its groups the backend's default timeout, whatever the world's is."""
    if dist.get_backend(group) != "fake":
        # Torch 2.14 has a public name for it, and warns of the private one.
        (getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout)(timeout, group)


def nccl_has_started(device: torch.device) -> bool:
    """Tells whether the default group has made its communicator, and so NCCL has read its variables."""
    return cast(Any, dist.group.WORLD)._get_backend(device)._is_initialized()


def flight_records() -> dict[str, bytes]:
    """Returns this process's latest collectives as JSON, for each back end that this torch has."""
    dumps = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
    module = cast(Any, torch._C)._distributed_c10d
    return {backend: getattr(module, name)() for backend, name in dumps.items() if hasattr(module, name)}


def own_groups() -> dict[str, list[int]]:
    """Returns the global ranks of each of this rank's groups, by the group's name in a flight record."""
    return {name: dist.get_process_group_ranks(group) for group, name in list(distributed_c10d._world.pg_names.items())}


def storage_info(file: str, offset: int, length: int) -> Any:
    """Returns where one chunk lies, as a checkpoint's `.metadata` records it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def cpu_computes_bf16() -> bool:
    """Without these instructions bf16 is emulated, and far slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def allow_compiled_variants(count: int) -> None:
    """One function is compiled for each shape of tile and of head group; torch gives up after eight."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, count)


def allow_any_length(x: torch.Tensor, usual: int | None = None) -> None:
    """Code that is compiled for this tensor will serve any size of its first dimension, from 2 up.

    It is tuned for the `usual` size, or else for this one.
    """
    from torch._dynamo import mark_dynamic

    mark_dynamic(x, 0, hint_override=usual)


def compile_through_autograd() -> None:
    """A compiled function may then call `torch.autograd.grad`, and its two passes become one graph."""
    from torch._dynamo import config

    config.trace_autograd_ops = True


def cpp_compiler_found() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def start_fake_world(rank: int, world_size: int) -> None:
    """Makes this process one rank of a job whose collectives send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def fake_tensors() -> AbstractContextManager[Any]:
    """Inside, new tensors have a shape, a device and a storage's size, but no data."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def body_of(operator: Any) -> Callable[..., Any] | None:
    """Returns the Python function behind an operator that `torch.library.custom_op` made."""
    definition = custom_ops._maybe_get_opdef(operator)
    return definition._init_fn if definition else None


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """`torch.library.custom_op` hides the signature of the function that it wraps."""
    body = function._init_fn if isinstance(function, custom_ops.CustomOpDef) else function
    return inspect.signature(body).parameters
