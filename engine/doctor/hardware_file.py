"""The measured machine, as a file for `ithaca plan --hardware`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from ...parallel_state.errors import Failure, Refusal
from ..plan.hardware import GIB, load_hardware
from ..watch.hardware import peak_flops
from .facts import Facts, link_rates, ranks_by_node

HEADER = "# Measured by `ithaca doctor`"


def hardware_text(facts: list[Facts]) -> str:
    """Rates are medians over the ranks, and memory is the poorest rank's."""
    machines, rates = [own.machine for own in facts], [own.rates for own in facts]
    first, nodes, on_gpu = machines[0], ranks_by_node(machines), machines[0].device_type == "cuda"
    base = "h100" if on_gpu else "cpu"
    typical, dtype = load_hardware(base), rates[0].dtype
    reached = {
        name: median(each.matmul_tflops[name] for each in rates)
        for name in ("bf16", "fp32")
        if all(name in each.matmul_tflops for each in rates)
    }
    # The maker's peak where it is known, so that the plan's MFU means what a run's does.
    peaks = {name: max(rate, (peak_flops(first.device_name, name) or 0) / 1e12) for name, rate in reached.items()}
    dtype = dtype if dtype in peaks else "fp32"
    attention = _median(each.attention_tflops for each in rates)
    measured = {
        "memory_gib": min(each.memory_bytes or 0 for each in machines) / GIB,
        **{f"{name}_tflops": peak for name, peak in peaks.items()},
        "memory_gb_per_s": median(each.memory_gb_per_s for each in rates),
        "devices_per_node": min(map(len, nodes.values())) if len(nodes) > 1 or (on_gpu and len(facts) > 1) else None,
        "host_memory_gib": min(each.host_memory_bytes for each in machines) / GIB,
        "node_link_gb_per_s": _median(link_rates(facts, across_nodes=False).values()),
        "network_gb_per_s": _median(link_rates(facts, across_nodes=True).values()),
        "host_link_gb_per_s": _median(each.host_link_gb_per_s for each in rates),
        "matmul_efficiency": reached[dtype] / peaks[dtype],
        "attention_efficiency": attention and min(1, max(0.001, attention / peaks[dtype])),
    }
    if not on_gpu:
        del measured["memory_gib"]
    unit = first.device_name + f", {first.threads} thread{'s' * (first.threads > 1)} a rank" * (not on_gpu)
    lines = [f"{HEADER} in {dtype}: {len(facts)} × {unit}.", f"device: {first.device_type}"]
    for key, value in measured.items():
        if value is None:
            value = getattr(typical, key) * (typical.link_efficiency if key.endswith("_per_s") else 1)
            lines.append(f"{key}: {_number(value)}  # not measured; as for `{base}`")
        else:
            lines.append(f"{key}: {_number(value)}")
    if on_gpu and re.search(r"H[128]00|B200|L40?S?\b", first.device_name) and "bf16" in peaks:
        lines.append(f"fp8_tflops: {_number(2 * peaks['bf16'])}  # not measured; twice bf16's, as the maker gives it")
    return "\n".join([*lines, "link_efficiency: 1  # the links' rates are those that are reached", ""])


def check_target(path: Path) -> None:
    """It runs before the measuring. Only an earlier file of the doctor's is replaced."""
    try:
        if path.exists() and not (path.is_file() and _is_ours(path)):
            raise Refusal(f"--output {path} exists, and `ithaca doctor` did not write it. Give a new file's name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise Refusal(f"--output {path} cannot be written: permission denied. Give another path.")
    except OSError as error:
        raise Refusal(f"--output {path} cannot be written: {error.strerror}. Give another path.") from None


def write_hardware(path: Path, facts: list[Facts]) -> None:
    try:
        path.write_text(hardware_text(facts), encoding="utf-8")
    except OSError as error:
        raise Failure(f"--output {path} cannot be written: {error.strerror}.") from None


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER)) in (HEADER.encode(), b"")


def _median(values: Iterable[float | None]) -> float | None:
    return median(known) if (known := [value for value in values if value]) else None


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{float(f'{max(value, 1e-4):.4g}'):g}"
