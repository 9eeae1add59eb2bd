"""How long a launch takes at the planner's rates for an H100. None was measured, so every time is an estimate."""

import math

from ithaca.engine.plan.hardware import LONG_DOCUMENT, SHORT_DOCUMENT, load_hardware
from tests.cuda.trace import MULTIPROCESSORS, Collective, Work

H100 = load_hardware("h100")
PEAK_TFLOPS = H100.peak_flops("bf16") / 1e12  # MFU is a share of this.
NVLINK_GB_PER_S, NETWORK_GB_PER_S, HOST_GB_PER_S = (H100.link_bytes_per_s(x) / 1e9 for x in ("node", "network", "host"))
LEAST_KERNEL_S, COLLECTIVE_LATENCY_S = 2e-6, 1e-5


def _attention_text(on_flash2: bool) -> str:
    short, long = H100.attention_flops("bf16", [SHORT_DOCUMENT, LONG_DOCUMENT], on_flash2) / 1e12
    return f"{short:.0f} at 8K to {long:.0f} at 128K"


STATED = (
    f"matmuls {H100.matmul_flops('bf16') / 1e12:.0f} TFLOP/s, or {H100.matmul_flops('fp8') / 1e12:,.0f} in FP8, "
    f"and {H100.grouped_matmul_share:g} of that if grouped; "
    f"attention {_attention_text(False)}, or {_attention_text(True)} by FlashAttention 2; "
    f"memory {H100.memory_bytes_per_s / 1e9:,.0f} GB/s, NVLink {NVLINK_GB_PER_S:.0f}, network {NETWORK_GB_PER_S:g}, "
    f"host {HOST_GB_PER_S:g}"
)


def device_seconds(work: Work) -> float:
    """How long a launch keeps the device from other work. Of a collective or a transfer, that is its memory traffic."""
    busy_share = min(1, work.blocks / MULTIPROCESSORS) if work.blocks else 1
    in_memory, rate = work.bytes / (H100.memory_bytes_per_s * busy_share), math.inf
    if work.kind == "matmul":
        dtype = work.unit.removeprefix("grouped ")
        rate = H100.matmul_flops(dtype) if dtype == work.unit else H100.grouped_matmul_flops(dtype)
    elif work.kind == "attention":
        rate = float(H100.attention_flops("bf16", max(work.keys, 1), on_flash2=work.unit == "flash2"))
    return max(in_memory, work.flops / rate, LEAST_KERNEL_S)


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
