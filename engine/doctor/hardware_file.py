"""Writes the measured machine as a file for `ithaca plan --hardware`."""

import os
import re
from pathlib import Path
from statistics import median

from ...parallel_state.errors import Refusal
from ..checkpoint.files import explained
from ..plan.hardware import GIB, load_hardware
from ..watch.hardware import peak_flops
from .facts import Facts, device_rates, link_rates, ranks_by_node

HEADER = "# Measured by `ithaca doctor`"


def hardware_text(facts: list[Facts]) -> str:
    """Rates are medians over the ranks, and memory is the poorest rank's."""
    machines = [own.machine for own in facts]
    first, nodes, on_gpu = machines[0], ranks_by_node(machines), machines[0].device_type == "cuda"
    base = "h100" if on_gpu else "cpu"
    typical, dtype = load_hardware(base), facts[0].dtype
    rates = {name: median(by_rank.values()) for name, by_rank in device_rates(facts).items()}
    reached = {name: rate for name in ("bf16", "fp32") if (rate := rates.get(f"{name} matmuls"))}
    # The maker's peak is used where it is known, so that the plan's MFU means what a run's does.
    peaks = {name: max(rate, (peak_flops(first.device_name, name) or 0) / 1e12) for name, rate in reached.items()}
    dtype = dtype if dtype in peaks else "fp32"
    inside, across = (link_rates(facts, across_nodes).values() for across_nodes in (False, True))
    measured = {
        **({"memory_gib": min(each.memory_bytes or 0 for each in machines) / GIB} if on_gpu else {}),
        **{f"{name}_tflops": peak for name, peak in peaks.items()},
        "memory_gb_per_s": rates["memory"],
        "devices_per_node": min(map(len, nodes.values())) if len(nodes) > 1 or (on_gpu and len(facts) > 1) else None,
        "host_memory_gib": min(each.host_memory_bytes for each in machines) / GIB,
        "node_link_gb_per_s": median(inside) if inside else None,
        "network_gb_per_s": median(across) if across else None,
        "host_link_gb_per_s": rates.get("copies to the host"),
        "matmul_efficiency": reached[dtype] / peaks[dtype],
        "attention_efficiency": min(1, max(0.001, rates["attention"] / peaks[dtype])) if "attention" in rates else None,
    }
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
    lines += [f"{part}_efficiency: 1  # the rates above are those that are reached" for part in ("memory", "link")]
    return "\n".join([*lines, ""])


def check_target(path: Path) -> None:
    """Refuses a bad path before anything is measured. Only a file that the doctor wrote may be replaced."""
    with explained(f"--output {path} cannot be written", "Give another path.", Refusal):
        if path.exists() and not (path.is_file() and _is_ours(path)):
            raise Refusal(f"--output {path} exists, and `ithaca doctor` did not write it. Give a new file's name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise PermissionError("permission denied")


def write_hardware(path: Path, facts: list[Facts]) -> None:
    with explained(f"--output {path} cannot be written", "Give another path."):
        path.write_text(hardware_text(facts), encoding="utf-8")


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER)) in (HEADER.encode(), b"")


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{float(f'{max(value, 1e-4):.4g}'):g}"
