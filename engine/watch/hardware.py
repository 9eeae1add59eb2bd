"""Tells how fast a device can be, and how much of its memory a run took."""

import re
from pathlib import Path

import torch

# These are the maker's dense TFLOP/s in bf16, and in fp32 without tensor cores. The first name that matches counts.
PEAK_TFLOPS = {
    r"GB200": (2500, 80),
    r"B200": (2250, 75),
    r"H[12]00 NVL": (835, 60),
    r"H[18]00 PCIe": (756, 51),
    r"H[18]00|G?H200": (989, 67),
    r"A[18]00": (312, 19.5),
    r"L40S": (362, 91.6),
    r"L4": (121, 30.3),
    r"A40": (149.7, 37.4),
}


def peak_flops(device_name: str, dtype: str) -> float | None:
    """Returns the FLOP/s in `bf16` or `fp32` of the GPU that `torch.cuda.get_device_name` names, if it is known."""
    for pattern, (bf16, fp32) in PEAK_TFLOPS.items():
        if re.search(rf"\b({pattern})\b", device_name, re.IGNORECASE) and "MIG" not in device_name:
            return {"bf16": bf16 * 1e12, "fp32": fp32 * 1e12}.get(dtype)
    return None


def peak_memory_bytes(device: torch.device) -> int:
    """Returns this rank's peak so far: allocated memory on a GPU, resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # The figure of `getrusage` may be the parent's, since it survives exec.
    return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024
