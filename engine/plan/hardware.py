"""The machines that a job is planned for: a small YAML file each."""

import os
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import psutil
from numpy.typing import ArrayLike
from pydantic import Field, ValidationError

from ...models.settings import Settings
from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from ..config.keys import at_line, shown
from ..config.values import typed
from ..config.yaml_reader import read_yaml

GIB = 2**30
MAX_BYTES = 2**20
USABLE_SHARE = 0.9  # The rest is for fragmentation, and for the estimate's error.
CUDA_RUNTIME_BYTES = 2 * GIB  # Torch's allocator does not count the context and NCCL's buffers.
SHORT_DOCUMENT, LONG_DOCUMENT = 2**13, 2**17  # Attention's rate rises between these lengths.
# Llama 3 had 419 unexpected interruptions in 54 days on 16,384 GPUs (arXiv 2407.21783, section 3.3.4).
LLAMA_3_GPU_MTBF_HOURS = round(16384 * 54 * 24 / 419)
# A file that sets one of these keys drops the exceptions to it that it would inherit.
EXCEPTIONS = {
    "matmul_efficiency": ["fp8_efficiency"],
    "attention_efficiency": ["long_attention_efficiency", "flash2_efficiency"],
    "link_efficiency": ["node_link_efficiency"],
}

_BUILT_IN = Path(str(resources.files("ithaca.configs"))) / "hardware"

Figure = Annotated[float, Field(ge=1e-6, le=1e6)]
Share = Annotated[float, Field(ge=0.001, le=1)]


class Hardware(Settings):
    """`docs/planning.md` explains each key. Rates are one device's, and links count one direction."""

    name: str
    device: Literal["cuda", "cpu"] = "cuda"
    compute_capability: Figure | None = None
    memory_gib: Figure | None = None
    bf16_tflops: Figure | None = None
    fp8_tflops: Figure | None = None
    fp32_tflops: Figure
    memory_gb_per_s: Figure
    devices_per_node: int = Field(gt=0, le=2**16)
    host_memory_gib: Figure
    node_link_gb_per_s: Figure
    network_gb_per_s: Figure
    host_link_gb_per_s: Figure
    matmul_efficiency: Share = 0.65
    fp8_efficiency: Share | None = None
    grouped_matmul_share: Share = 0.8
    attention_efficiency: Share = 0.35
    long_attention_efficiency: Share | None = None
    flash2_efficiency: Share | None = None
    memory_efficiency: Share = 0.8
    link_efficiency: Share = 0.75
    node_link_efficiency: Share | None = None
    node_latency_us: Figure = 3.4  # These two are a ring's hop in NCCL's tuning model, over NVLink and the network.
    network_latency_us: Figure = 14
    storage_gb_per_s: Figure | None = None  # Unlike the other rates, it is the whole job's.
    gpu_mtbf_hours: float = Field(default=LLAMA_3_GPU_MTBF_HOURS, ge=1, le=1e12)
    restart_minutes: float = Field(default=5, ge=0, le=1e6)

    def __hash__(self) -> int:
        """It is part of the keys of the planner's caches."""
        return hash(self.name)

    def peak_flops(self, dtype: str) -> float:
        return 1e12 * (self.bf16_tflops if dtype == "bf16" and self.bf16_tflops else self.fp32_tflops)

    @property
    def highest_flops(self) -> float:
        return 1e12 * max(self.fp32_tflops, self.bf16_tflops or 0, self.fp8_tflops or 0)

    def matmul_flops(self, dtype: str) -> float:
        """Returns the FLOP/s that a large matmul reaches in `bf16`, `fp32` or `fp8`."""
        if dtype == "fp8" and self.fp8_tflops:
            return 1e12 * self.fp8_tflops * (self.fp8_efficiency or self.matmul_efficiency)
        return self.peak_flops(dtype) * self.matmul_efficiency

    def grouped_matmul_flops(self, dtype: str) -> float:
        return self.matmul_flops(dtype) * self.grouped_matmul_share

    def attention_flops(self, dtype: str, keys: ArrayLike, on_flash2: ArrayLike = False) -> np.ndarray:
        """Returns the FLOP/s that are reached over documents of these lengths."""
        fastest = self.attention_efficiency
        gains = 1, (self.long_attention_efficiency or fastest) / fastest
        gain = np.interp(np.log2(keys), np.log2([SHORT_DOCUMENT, LONG_DOCUMENT]), gains)
        return self.peak_flops(dtype) * gain * np.where(on_flash2, self.flash2_efficiency or fastest, fastest)

    @property
    def memory_bytes_per_s(self) -> float:
        return 1e9 * self.memory_gb_per_s * self.memory_efficiency

    def link_bytes_per_s(self, link: Literal["node", "network", "host"]) -> float:
        if link == "node":
            return 1e9 * self.node_link_gb_per_s * (self.node_link_efficiency or self.link_efficiency)
        return 1e9 * (self.network_gb_per_s if link == "network" else self.host_link_gb_per_s) * self.link_efficiency

    def hop_s(self, link: Literal["node", "network"]) -> float:
        return 1e-6 * (self.node_latency_us if link == "node" else self.network_latency_us)

    @property
    def storage_bytes_per_s(self) -> float | None:
        return self.storage_gb_per_s and 1e9 * self.storage_gb_per_s

    def with_options(self, options: dict[str, float]) -> "Hardware":
        """Returns a copy with the keys that the command line's options of the same names have set."""
        try:
            return Hardware.model_validate(self.model_dump() | options)
        except ValidationError as error:
            problem = error.errors()[0]
            option, fault = str(problem["loc"][0]).replace("_", "-"), problem["msg"].removeprefix("Input ")
            raise Refusal(f"--{option} {problem['input']:g} {fault}. Change it, or leave it out.") from None

    def usable_bytes(self, ranks_per_node: int) -> int:
        """Returns what one rank's peak may be."""
        if self.memory_gib is None:
            return self.usable_host_bytes // ranks_per_node
        return max(0, int(USABLE_SHARE * (self.memory_gib * GIB - CUDA_RUNTIME_BYTES)))

    @property
    def usable_host_bytes(self) -> int:
        return int(USABLE_SHARE * self.host_memory_gib * GIB)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load_hardware(source: str) -> Hardware:
    """Loads a built-in machine by its name, or a file."""
    path = Path(os.path.expanduser(source))
    if source.lower() in built_in_names():
        path = _BUILT_IN / f"{source.lower()}.yaml"
    elif not os.path.isfile(path):
        raise Refusal(f"the hardware {shown(source)} is neither a file nor one of {', '.join(built_in_names())}")
    values = {"name": path.stem} | _read(path)
    if values.get("device") == "cpu":
        values.setdefault("host_memory_gib", host_memory_bytes() / GIB)
        if path.parent == _BUILT_IN and _cpu_has_bf16():
            values["bf16_tflops"] = 4 * values["fp32_tflops"]
    try:
        hardware = Hardware.model_validate(values)
    except ValidationError as error:
        raise Refusal("\n".join(_problem(path, values, problem) for problem in error.errors())) from None
    if hardware.device == "cuda" and hardware.memory_gib is None:
        raise Refusal(f"{path}: memory_gib is missing; give one GPU's memory, or start with `extends: h100`")
    if hardware.device == "cpu" and hardware.memory_gib is not None:
        raise Refusal(f"{path}: with device: cpu the ranks share host_memory_gib; remove memory_gib")
    return hardware


def host_memory_bytes() -> int:
    """Returns this machine's memory, or less if a container or a Slurm job limits this process."""
    limits, root, lines = [psutil.virtual_memory().total], Path("/sys/fs/cgroup"), []
    with suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    for _, controller, own in (line.split(":", 2) for line in lines):
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)  # They are cgroup v2's and v1's.
        for group in [Path(own.lstrip("/")), *Path(own.lstrip("/")).parents] if name else []:
            with suppress(OSError, ValueError):  # The group may not exist, or may have no limit.
                limits.append(int((root / controller / group / str(name)).read_text()))
    return min(limits)


def _read(path: Path) -> dict[str, Any]:
    data = read_yaml(read_text(path, MAX_BYTES), str(path))
    if not isinstance(data, dict):
        raise Refusal(f"{path} must hold `key: value` pairs, such as `extends: h100`, not {shown(data)}")
    values = {}
    if (base := data.pop("extends", None)) is not None:
        if str(base).lower() not in built_in_names():
            raise Refusal(f"{path}: extends={shown(base)} must be one of {', '.join(built_in_names())}")
        values = _read(_BUILT_IN / f"{base.lower()}.yaml")
    dropped = {exception for key in data for exception in EXCEPTIONS.get(key, [])}
    values = {key: value for key, value in values.items() if key not in dropped}
    for key, value in data.items():
        origin = at_line(str(path), key)
        if key not in Hardware.model_fields:
            raise Refusal(f"{origin}: unknown key {shown(key)}; the keys are {', '.join(Hardware.model_fields)}")
        values[str(key)] = typed(value, Hardware.model_fields[key].annotation, key, origin)
    return values


def _problem(path: Path, values: dict[str, Any], problem: Any) -> str:
    key = problem["loc"][0]
    if problem["type"] == "missing":
        return f"{path}: {key} is missing; give it, or start with `extends: h100`"
    return f"{path}: {key}={shown(values[key])} {problem['msg'].removeprefix('Input ')}"


def _cpu_has_bf16() -> bool:
    with suppress(OSError):
        return not {"avx512_bf16", "amx_tile"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False
