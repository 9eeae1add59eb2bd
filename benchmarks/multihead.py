"""The memory of one forward and backward pass of `UlyssesMultiheadAttention` on one CPU, beside the native module's.

MALLOC_MMAP_THRESHOLD_=65536 python -m benchmarks.multihead
"""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ithaca.models import UlyssesMultiheadAttention


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(module: nn.Module, tokens: int, width: int, causal: bool, padded: bool) -> tuple[float, float]:
    """Resident memory above the input's: when the forward pass has ended, and at the peak."""
    x = torch.randn(tokens, 1, width, requires_grad=True)
    options: dict[str, Any] = {"need_weights": False, "is_causal": causal}
    if padded:
        options["key_padding_mask"] = torch.arange(tokens)[None] >= tokens - 8
    if causal and not isinstance(module, UlyssesMultiheadAttention):
        options["attn_mask"] = torch.ones(tokens, tokens, dtype=torch.bool).triu_(1)
    before = resident_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    loss = module(x, x, x, **options)[0].sum()
    kept = resident_mib("VmRSS")
    loss.backward()
    return kept - before, resident_mib("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--heads", type=int, default=8)
    args = parser.parse_args()
    for causal_and_padded in (False, True):
        for kind in (nn.MultiheadAttention, UlyssesMultiheadAttention):
            for tokens in (512, args.tokens):  # the first loads the code
                module = kind(args.width, args.heads)
                kept, peak = measure(module, tokens, args.width, causal_and_padded, causal_and_padded)
            print(f"{kind.__name__}, {causal_and_padded=}: kept {kept:.0f} MiB, peak {peak:.0f} MiB")


if __name__ == "__main__":
    main()
