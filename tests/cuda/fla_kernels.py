"""flash-linear-attention on the fake H100. Its own Python runs, and its Triton kernels are noted, not launched."""

import math

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from .device import DeviceError
from .fake_h100 import DEVICE
from .operators import touched_bytes
from .trace import Work

# What each kernel writes. It reads its other tensors.
WRITES = {
    "chunk_local_cumsum_scalar_kernel": ["o"],
    "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": ["A", "Ai"],
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": ["A", "w", "u"],
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": ["h", "v_new", "ht"],
    "chunk_fwd_kernel_o": ["o"],
    "chunk_gated_delta_rule_fwd_kernel_wy": ["w", "u"],
    "chunk_bwd_kernel_dv_local": ["dv"],
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": ["dh", "dh0", "dv2"],
    "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": ["dq", "dk", "dv2", "db", "dg"],
}
# Each pass's FLOPs for a token and an element of the state, as MFU counts them, go to its last large kernel.
FLOPS = {"chunk_fwd_kernel_o": 6, "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": 12}
compile_and_launch, _prune = JITFunction.run, Autotuner.prune_configs


def install():
    take_first_configurations()
    JITFunction.run = note


def take_first_configurations():
    """Tuning needs a GPU's clock."""
    Autotuner.prune_configs = lambda self, keywords: _prune(self, keywords)[:1]


def note(kernel, *args, grid, warmup, **keywords):
    name, given = kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=False)) | keywords
    tensors = {key: x for key, x in given.items() if isinstance(x, torch.Tensor)}
    if not all(x.is_cuda and x.is_contiguous() for x in tensors.values()):
        raise DeviceError(f"{name} got a tensor that is on the CPU or not contiguous")
    blocks = grid(given) if callable(grid) else grid
    if blocks[0] >= 2**31 or any(count >= 2**16 for count in blocks[1:]):
        raise DeviceError(f"{name} has the grid {blocks}, which is too large for CUDA")
    reads, writes = ([x for key, x in tensors.items() if (key in WRITES[name]) == side] for side in (False, True))
    flops = FLOPS[name] * given["v"].numel() * given["K"] if name in FLOPS else 0
    work = Work("linear attention", touched_bytes(reads + writes), flops, blocks=math.prod(blocks))
    DEVICE.launch(name, work, reads, writes)
