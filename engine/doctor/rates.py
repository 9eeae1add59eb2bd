"""Measures how fast one device multiplies, attends and copies."""

import math
import time
from collections.abc import Callable

import torch

from ...models.attention.kernels import Kernel
from ...models.attention.masks import Mask
from ...models.mixers.softmax import attended_pairs

ROUNDS = 5
ROUND_S = {"cuda": 0.2, "cpu": 0.03}  # A GPU needs a while to reach its power limit.
MATMUL_SIZE = {"cuda": 8192, "cpu": 768}
ATTENTION_SHAPE = {"cuda": (16384, 16), "cpu": (1024, 2)}  # These are tokens and heads.
COPY_BYTES = {"cuda": 2**29, "cpu": 2**26}  # No cache holds that much.


def fastest_seconds(work: Callable[[], object], device: torch.device, calls: int | None = None) -> float:
    """Times one call, in the best of a few rounds: whatever else runs on the machine can only slow a round down."""

    def timed(count: int) -> float:
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        for _ in range(count):
            work()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - started) / count

    work()  # The first call loads kernels, and opens connections.
    calls = calls or math.ceil(ROUND_S[device.type] / timed(1))
    return min(timed(calls) for _ in range(ROUNDS))


def matmul_tflops(device: torch.device, dtype: torch.dtype) -> float:
    size = MATMUL_SIZE[device.type]
    x, weight, out = torch.randn(3, size, size, device=device, dtype=dtype)  # Zeros would draw less power.
    return 2 * size**3 / fastest_seconds(lambda: torch.mm(x, weight.T, out=out), device) / 1e12


def attention_tflops(kernel: Kernel, device: torch.device, dtype: torch.dtype, shape: tuple[int, int, int]) -> float:
    """Times the forward and backward pass over one causal document, and counts FLOPs as a run's MFU does."""
    tokens, heads, head_size = shape
    q, k, v, grad = torch.randn(4, *shape, device=device, dtype=dtype)
    mask = Mask((0, tokens), (0, tokens), causal=True, window_left=None)
    seconds = fastest_seconds(lambda: kernel.backward(grad, q, k, v, *kernel.forward(q, k, v, mask), mask), device)
    return 12 * attended_pairs(tokens, None) * heads * head_size / seconds / 1e12


def memory_gb_per_s(device: torch.device) -> float:
    """Counts both the bytes read and the bytes written."""
    source, target = torch.ones(2, COPY_BYTES[device.type] // 4, device=device)
    return 2 * source.nbytes / fastest_seconds(lambda: target.copy_(source), device) / 1e9


def host_link_gb_per_s(device: torch.device) -> float:
    source = torch.ones(COPY_BYTES[device.type] // 4, device=device)
    pinned = torch.empty(source.shape, pin_memory=True)
    return source.nbytes / fastest_seconds(lambda: pinned.copy_(source, non_blocking=True), device) / 1e9
