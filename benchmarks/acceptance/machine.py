"""What this machine has, and the environment in which the checks find Ithaca on it."""

import json
import os
import platform
import re
import sys
import tomllib
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .process import ProcessTree

ROOT = Path(__file__).resolve().parents[2]
GIB = 2**30
# Estimates of what a rank of the small model takes, with CUDA's libraries, its context and the compiler.
RANK_HOST_BYTES, RANK_GPU_BYTES = {"cuda": 6 * GIB, "cpu": 2 * GIB}, 3 * GIB
UNUSED = {"pyarrow", "huggingface-hub"}  # no check reads Parquet or asks the hub
OPTIONAL = "transformers", "triton", "flash-attn-4", "flash_attn_3", "flash-attn", "transformer-engine", "torchao"


class Unusable(Exception):
    """No check can run on this machine."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    device: str
    device_name: str = "CPU"
    gpus: int = 0
    gpu_bytes: int = 0  # of the first one
    cores: int
    host_bytes: int
    versions: dict[str, str]
    missing: list[str]  # requirements that the checks need, as pip takes them

    @property
    def capacity(self) -> int:
        """How many small ranks can run side by side."""
        on_gpu = self.gpu_bytes // RANK_GPU_BYTES if self.gpus else self.cores
        return max(1, min(self.cores, self.host_bytes // RANK_HOST_BYTES[self.device], on_gpu))


def environment(scratch: Path) -> dict[str, str]:
    """Links give the checkout's folders the names that an install would, so Ithaca need not be installed."""
    (scratch / "path/ithaca").mkdir(parents=True)
    for package, folder in _pyproject()["tool"]["setuptools"]["package-dir"].items():
        (scratch / "path" / package.replace(".", "/")).symlink_to(ROOT / folder)
    path = [str(scratch / "path"), str(ROOT), os.environ.get("PYTHONPATH")]
    # Without its cache on disk, FlashAttention 4 compiles its kernels again in every process.
    defaults = {"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"}
    fixed = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    return defaults | os.environ | fixed


def probe(device: str, scratch: Path, env: dict[str, str], log: Path, seconds: float) -> Machine:
    """Torch is asked in another process: a broken driver can hang it, and its context would take GPU memory."""
    answer = scratch / "machine.json"
    process = ProcessTree([sys.executable, "-m", __name__, device, str(answer)], env, log)
    try:
        process.wait(seconds)
        exit_code = process.exit_code()
    finally:
        process.kill()
    if exit_code is None:
        late = f"Importing torch and finding the devices took over {seconds:.3g} s."
        raise Unusable(f"{late} Check the driver, or raise --minutes.")
    if exit_code:
        raise Unusable(log.read_text(errors="replace").strip().rpartition("\n")[2] or f"torch ended with {exit_code}.")
    return Machine(**json.loads(answer.read_text()))


def missing_requirements() -> list[str]:
    named = {re.split(r"[^\w.-]", entry)[0]: entry for entry in _pyproject()["project"]["dependencies"]}
    return [entry for name, entry in named.items() if name not in UNUSED and not _version(name)]


def _pyproject() -> dict[str, Any]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def _version(distribution: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def _cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota is "max" if there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def _host_bytes() -> int:
    try:
        from ithaca.engine.plan.hardware import host_memory_bytes
    except ImportError:  # it knows a Slurm job's limit, but needs packages that may be missing
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return host_memory_bytes()


def _look_around(device: str) -> Machine:
    if not find_spec("torch"):
        sys.exit(f"{sys.executable} has no torch. Name a Python that has: `make gpu PYTHON=.venv/bin/python`.")
    import torch
    from torch.cuda import nccl

    versions, gpus = {"Python": platform.python_version(), "torch": str(torch.__version__)}, {}
    if device == "cuda":
        if not torch.cuda.is_available():
            advice = "Check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install a CUDA build"
            sys.exit(f"torch {torch.__version__} sees no GPU. {advice}, or add --device cpu for a dry run.")
        first = torch.cuda.get_device_properties(0)
        versions |= {"CUDA": str(torch.version.cuda), "NCCL": ".".join(map(str, nccl.version()))}
        gpus = {"gpus": torch.cuda.device_count(), "device_name": first.name, "gpu_bytes": first.total_memory}
    versions |= {name: version for name in OPTIONAL if (version := _version(name))}
    host = {"cores": _cores(), "host_bytes": _host_bytes()}
    return Machine(device=device, versions=versions, missing=missing_requirements(), **host, **gpus)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(asdict(_look_around(sys.argv[1]))))
