"""The rates at which an H100 SXM is assumed to work. None was measured here, so every time from them is an estimate."""

import math

import numpy as np

from ithaca.engine.runtime.slow_attention import FAST_ATTENTION_RATE, MATMUL_RATE, SLOW_ATTENTION_RATE
from tests.cuda.trace import MULTIPROCESSORS, Collective, Work

PEAK_TFLOPS = 989  # in bf16: what MFU is a share of
MATMUL_TFLOPS = {"bf16": MATMUL_RATE, "fp8": 1300, "fp32": 50}
# For documents of up to 8K and from 128K. FlashAttention 2, which torch's own kernel is, has no code for Hopper.
ATTENTION_TFLOPS = dict.fromkeys(["flash4", "flash3", "cudnn"], (FAST_ATTENTION_RATE, 500)) | {
    "flash2": (SLOW_ATTENTION_RATE, 300)
}
MEMORY_GB_PER_S, NVLINK_GB_PER_S, NETWORK_GB_PER_S, HOST_GB_PER_S = 2800, 330, 37.5, 24
LEAST_KERNEL_S, COLLECTIVE_LATENCY_S = 2e-6, 1e-5

STATED = (
    f"matmuls {MATMUL_TFLOPS['bf16']} TFLOP/s, or {MATMUL_TFLOPS['fp8']:,} in FP8; attention "
    "{} at 8K to {} at 128K, or {} to {} by FlashAttention 2; ".format(
        *ATTENTION_TFLOPS["flash4"], *ATTENTION_TFLOPS["flash2"]
    )
    + f"memory {MEMORY_GB_PER_S:,} GB/s, NVLink {NVLINK_GB_PER_S}, network {NETWORK_GB_PER_S}, host {HOST_GB_PER_S}"
)


def device_seconds(work: Work) -> float:
    """How long a launch keeps the device from other work. Of a collective or a transfer, that is its memory traffic."""
    busy_share = min(1, work.blocks / MULTIPROCESSORS) if work.blocks else 1
    in_memory, tflops = work.bytes / (MEMORY_GB_PER_S * 1e9 * busy_share), math.inf
    if work.kind == "matmul":
        tflops = MATMUL_TFLOPS[work.unit]
    elif work.kind == "attention":
        tflops = float(np.interp(math.log2(work.keys), (13, 17), ATTENTION_TFLOPS[work.unit]))
    return max(in_memory, work.flops / tflops / 1e12, LEAST_KERNEL_S)


def link_seconds(work: Work, collective: Collective | None, rank: int, ranks_per_node: int) -> float:
    """How long a collective, or a copy between host and device, is under way."""
    if not collective:
        return work.bytes / (HOST_GB_PER_S * 1e9)
    neighbours = [peer for peer in collective.ranks if peer // ranks_per_node == rank // ranks_per_node]
    if collective.transfers:
        far = [each for each in collective.transfers if each.peer not in neighbours]
        on_links = [(collective.transfers, NVLINK_GB_PER_S), (far, NETWORK_GB_PER_S)]
        slowest = max(
            sum(each.bytes for each in transfers if each.sends == side) / rate
            for transfers, rate in on_links
            for side in (True, False)
        )
    else:  # a ring leaves the node through the adapters of all its ranks there
        network = math.inf if len(neighbours) == len(collective.ranks) else NETWORK_GB_PER_S * len(neighbours)
        slowest = collective.sent / min(NVLINK_GB_PER_S, network)
    return COLLECTIVE_LATENCY_S + slowest / 1e9
