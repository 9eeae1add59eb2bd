"""Reads a process's place in a job that torchrun or srun started, and finds its device and its cores."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...parallel_state.errors import Refusal
from .status import node_name
from .wire import LOOPBACK


@dataclass(frozen=True, kw_only=True)
class Placement:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    launcher: str = "ithaca"  # It may also be torchrun or srun.

    @classmethod
    def from_environment(cls, env: Mapping[str, str]) -> "Placement | None":
        """Returns None outside a job. torchrun's variables come first, since srun may have started torchrun."""
        if "RANK" in env and "WORLD_SIZE" in env and not _copied_from_slurm(env):
            world_size = _number(env, "WORLD_SIZE", 1)
            rank = _number(env, "RANK", 0, world_size)
            local_size = _number(env, "LOCAL_WORLD_SIZE", 1) if "LOCAL_WORLD_SIZE" in env else 1
            local_rank = _number(env, "LOCAL_RANK", 0) if "LOCAL_RANK" in env else 0
            launcher = "torchrun"
        # A batch script has SLURM_PROCID too, but no step. A step of one task, such as a shell, has no peers to join.
        elif "SLURM_PROCID" in env and env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
            world_size = _number(env, "SLURM_STEP_NUM_TASKS", 1)
            rank = _number(env, "SLURM_PROCID", 0, world_size)
            local_size, local_rank, launcher = _tasks_on_this_node(env), _number(env, "SLURM_LOCALID", 0), "srun"
        else:
            return None
        return cls(
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            local_world_size=max(local_size, local_rank + 1),
            launcher=launcher,
        )

    @property
    def on_one_node(self) -> bool:
        return self.local_world_size == self.world_size

    def gpu_index(self, visible: int, share_gpus: bool = False) -> int:
        if share_gpus:
            return self.local_rank % visible
        unbound = "gpu:none" in os.environ.get("SLURMD_TRES_BIND", "")
        if visible == 1 and self.launcher == "srun" and not unbound:  # Slurm has bound one GPU to each task.
            return 0
        if self.local_world_size > visible:
            raise Refusal(
                f"this node has {self.local_world_size} ranks but {visible} visible GPU{'s' * (visible != 1)}. "
                "Start one rank for each GPU, check CUDA_VISIBLE_DEVICES, or set train.device=cpu. "
                "To try a layout on too few GPUs, set run.share_gpus=true."
            )
        return self.local_rank

    def threads(self, env: Mapping[str, str]) -> int:
        cores = len(os.sched_getaffinity(0))
        granted = self.launcher == "srun" and "SLURM_CPUS_PER_TASK" in env and _number(env, "SLURM_CPUS_PER_TASK", 1)
        if 0 < granted <= cores:  # Slurm may be told of more CPUs than a node has.
            return granted
        with suppress(OSError, ValueError):  # A container may have a quota. Without one, the file says "max".
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            cores = min(cores, int(quota) // int(period))
        return max(1, cores // self.local_world_size)


def job_name(place: Placement, env: Mapping[str, str]) -> str:
    """All ranks of one start give the same name, and another step or a requeue gives another."""
    if place.launcher != "srun":
        return f"port{master_port(place, env)}.{place.world_size}"
    restarts = _number(env, "SLURM_RESTART_COUNT", 0) if "SLURM_RESTART_COUNT" in env else 0
    return f"{_number(env, 'SLURM_JOB_ID', 0)}.{restarts}.{_number(env, 'SLURM_STEP_ID', 0)}"


def master_address(place: Placement, env: Mapping[str, str]) -> str | None:
    """Only srun's ranks can do without MASTER_ADDR."""
    return None if place.launcher == "srun" and not env.get("MASTER_ADDR") else _text(env, "MASTER_ADDR")


def master_port(place: Placement, env: Mapping[str, str]) -> int:
    """Returns 0 for any free port."""
    return 0 if place.launcher == "srun" and not env.get("MASTER_PORT") else _number(env, "MASTER_PORT", 1, 2**16)


def own_address(place: Placement) -> str | None:
    """Returns this rank's address, if it can tell. Only rank 0 asks, since Slurm limits a user's requests."""
    if place.on_one_node:
        return LOOPBACK
    if place.launcher != "srun":
        return None
    # A node's name in Slurm need not resolve. A container has no scontrol, and there the name has to do.
    with suppress(OSError, subprocess.TimeoutExpired):
        shown = subprocess.run(["scontrol", "show", "node", node_name()], capture_output=True, text=True, timeout=60)
        if address := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return address[1]
    return node_name()


def _copied_from_slurm(env: Mapping[str, str]) -> bool:
    """Enroot's hook for PyTorch images gives srun's tasks some of torchrun's variables, but not LOCAL_WORLD_SIZE."""
    slurms = env.get("SLURM_PROCID"), env.get("SLURM_STEP_NUM_TASKS")
    return "LOCAL_WORLD_SIZE" not in env and (env["RANK"], env["WORLD_SIZE"]) == slurms


def _tasks_on_this_node(env: Mapping[str, str]) -> int:
    """Reads the count from Slurm's list, such as `8(x2),4`."""
    counts, node = _text(env, "SLURM_STEP_TASKS_PER_NODE"), _number(env, "SLURM_NODEID", 0)
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    raise Refusal(f"SLURM_STEP_TASKS_PER_NODE={counts!r} has no entry for SLURM_NODEID={env['SLURM_NODEID']}.")


def _text(env: Mapping[str, str], name: str) -> str:
    if text := env.get(name, "").strip():
        return text
    raise Refusal(
        f"the environment is that of a torchrun or srun job, but {name} is not set. "
        "Set it, or unset RANK and SLURM_PROCID to run alone."
    )


def _number(env: Mapping[str, str], name: str, least: int, end: int = 2**63) -> int:
    text = _text(env, name)
    if not (re.fullmatch(r"[0-9]{1,18}", text) and least <= int(text) < end):
        bound = f"from {least} to {end - 1}" if end < 2**63 else f"of at least {least}"
        raise Refusal(f"{name}={text!r} in the environment must be a whole number {bound}.")
    return int(text)
