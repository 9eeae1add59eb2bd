"""flash-linear-attention's own kernels behind our adapter: run by Triton's interpreter, and compiled for an H100."""

import importlib
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from ithaca.models.delta.kernels import DeltaNeeds, Fla, delta_candidates
from ithaca.models.delta.self_test import self_test_linear_attention
from ithaca.models.self_test import TOLERANCE

from .fake_h100 import H100, world
from .test_released_libraries import in_own_process


def teach_bf16():
    """The interpreter holds bf16 as its bits, and would multiply those. It also truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def wide(x):
        is_bf16 = x.dtype.scalar == tl.bfloat16
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_bf16 else x

    def rounded(x):
        bits = x.data.astype(np.float32).view(np.uint32)
        return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)

    def cast(self, x, to):
        return rounded(wide(x)) if to.scalar == tl.bfloat16 else plain_cast(self, wide(x), to)

    def binary(self, a, b, operator):
        result = plain_binary(self, wide(a), wide(b), operator)
        return rounded(result) if a.dtype.scalar == tl.bfloat16 else result

    builder = InterpreterBuilder
    plain_cast, plain_binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot
    builder.cast_impl, builder.binary_op = cast, binary
    builder.create_fneg = lambda self, x: cast(self, TensorHandle(-wide(x).data, wide(x).dtype), x.dtype)
    builder.create_dot = lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest)


def interpreted():
    """Returns the adapter, in a process where the library's kernels run on the CPU."""
    import triton.language as tl

    from .fla_kernels import take_first_configurations

    kernel = Fla()
    with warnings.catch_warnings(action="ignore"):
        assert kernel.missing() is None
    take_first_configurations()
    teach_bf16()
    # The interpreter counts a loop in Python's integers, and two loops call a tensor's method on theirs.
    library = importlib.import_module("fla.ops.common.chunk_delta_h")
    library.range = lambda *bounds: (tl.full([], index, tl.int32) for index in range(*bounds))
    kernel.tuning_tokens = 3
    return kernel


def check_interpreted(needs, tolerance):
    TOLERANCE[needs.dtype] = tolerance
    return self_test_linear_attention(interpreted(), [needs])


@pytest.mark.parametrize(
    ("dtype", "heads_and_widths", "tolerance"),
    [(torch.float32, (2, 2, 32, 16), 1e-5), (torch.bfloat16, (1, 2, 128, 128), TOLERANCE[torch.bfloat16] / 2)],
    ids=["documents and pieces in fp32", "documents in bf16 at Qwen's widths"],
)
def test_the_interpreted_kernels_pass_the_self_test(monkeypatch, dtype, heads_and_widths, tolerance):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Triton reads it when it is imported.
    needs = DeltaNeeds(torch.device("cpu"), dtype, *heads_and_widths, in_pieces=dtype == torch.float32)
    assert in_own_process(check_interpreted, needs, tolerance) is None


def self_test_while_compiling():
    """Returns the verdict, the host's waits inside the library, and each kernel's binary."""
    from triton.runtime.jit import JITFunction

    from . import fla_kernels

    def compile_and_note(kernel, *args, grid, warmup, **keywords):
        binary = fla_kernels.compile_and_launch(kernel, *args, grid=grid, warmup=True, **keywords)
        is_for_h100 = ".target sm_90" in binary.asm["ptx"] and bool(binary.asm["cubin"])
        fits[binary.name, binary.hash] = is_for_h100 and binary.metadata.shared <= H100.shared_memory_per_block_optin
        fla_kernels.note(kernel, *args, grid=grid, warmup=warmup, **keywords)

    fits, needs = {}, DeltaNeeds(torch.device("cuda", 0), torch.bfloat16, 2, 2, 128, 128)
    fla_kernels.install()
    with world(0, 1) as trace, mock.patch.object(JITFunction, "run", compile_and_note):
        verdict = self_test_linear_attention(delta_candidates("fla", [needs])[0], [needs])
    assert {name for name, _ in fits} == fla_kernels.WRITES.keys()
    waits = [sync for sync in trace.host_syncs if any("delta/kernels/" in frame for frame in sync.stack)]
    return verdict, waits, [name for (name, _), fit in fits.items() if not fit]


def test_the_kernels_compile_for_an_h100_and_never_make_the_host_wait(on_h100):
    assert on_h100(self_test_while_compiling) == (None, [], [])
