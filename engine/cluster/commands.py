"""Runs Slurm's commands, and reads their output."""

import os
import re
import signal
import subprocess
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from ...parallel_state.errors import Failure, Refusal

TIMEOUT_S = 120
# Defaults for squeue and sinfo could hide the job or its nodes.
_FILTERS = re.compile(r"(SQUEUE|SINFO)_")
# The job or the rank from which one submits must not leak into the new job.
_PLACE = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_ADDR$|TORCHELASTIC_|ITHACA_(KEEPER|SECRET)$")
_ALLOCATION = re.compile(r"SLURM_(?!CONF|CLUSTERS|JWT)|SLURMD_|SRUN_|PMIX?_|CUDA_VISIBLE_DEVICES$")
# A variable SBATCH_X would override the script's directive. Most are named after theirs; these are not.
_MEMORY, _GPUS = ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"], ["GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"]
_OVERRIDDEN_BY = {"time": ["TIMELIMIT"], "requeue": ["NO_REQUEUE"], "no-requeue": ["REQUEUE"]}
_OVERRIDDEN_BY |= dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _MEMORY)
_OVERRIDDEN_BY |= dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), _GPUS)


@dataclass(frozen=True)
class JobRecord:
    state: str
    reason: str
    may_requeue: bool  # It is false for salloc, srun and --no-requeue.
    partition: str
    nodes: int

    @classmethod
    def of(cls, job: str) -> "JobRecord":
        fields = ("State", "Reason", "BatchFlag", "Requeue", "Partition", "NumNodes")
        columns = ",".join(f"{name}:0|" for name in fields)
        lines = call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={columns}").splitlines()
        try:
            state, reason, batch, requeue, partition, nodes, _ = map(str.strip, lines[0].split("|"))
            return cls(state, reason, batch != "0" and requeue == "1", partition, int(nodes))
        except (IndexError, ValueError):
            raise Failure(f"squeue does not describe job {job}: {lines[:1]}") from None

    @property
    def out_of_time(self) -> bool:
        return self.state in ("COMPLETING", "TIMEOUT") and self.reason == "TimeLimit"

    @property
    def goes_on(self) -> bool:
        """The job was not cancelled or requeued meanwhile. `scontrol requeue` would revive a cancelled job."""
        return self.state == "RUNNING" or self.out_of_time


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    reason: str
    command: str  # For a batch job, this is the script.

    @property
    def waits(self) -> bool:
        return self.state not in ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT")


def own_jobs() -> list[QueuedJob]:
    lines = call("squeue", "--noheader", "--me", "--all", "--format=%A|%T|%r|%o").splitlines()
    return [QueuedJob(*row) for line in lines if len(row := line.split("|", 3)) == 4 and row[0].isdecimal()]


def cancel(job: str) -> None:
    call("scancel", job)


def save_and_end(job: str) -> None:
    """The signal alone would make `ithaca keep` requeue the job, and a plain scancel may not wait for the save."""
    call("scontrol", "update", f"JobId={job}", "Requeue=0")
    call("scancel", "--signal=USR1", job)


def requeue(job: str) -> None:
    call("scontrol", "requeue", job)


def exclude(job: str, nodes: set[str]) -> None:
    """Slurm takes this only for a pending job."""
    call("scontrol", "update", f"JobId={job}", f"ExcNodeList={','.join(sorted(nodes))}")


def excluded_nodes(job: str) -> set[str]:
    node_list = call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%x").strip()
    return set(call("scontrol", "show", "hostnames", node_list).split()) if node_list not in ("", "(null)") else set()


def partition_nodes(partition: str | None, columns: str = "%G %f") -> dict[str, str]:
    """Maps each node of a partition, or of the default one, to `columns`: its generic resources and features."""
    chosen = [f"--partition={partition}"] if partition else []
    rows = (line.split("|", 2) for line in call("sinfo", "-hN", f"--format=%N|%P|{columns}", *chosen).splitlines())
    return {row[0]: row[2] for row in rows if len(row) == 3 and (partition or row[1].endswith("*"))}


def sbatch(script: str) -> str:
    """Submits the script, and returns the new job's id."""
    in_a_job = "SLURM_JOB_ID" in os.environ
    leaks = [name for name in os.environ if _PLACE.match(name) or (in_a_job and _ALLOCATION.match(name))]
    for name in re.findall(r"^#SBATCH --([\w-]+)", Path(script).read_text("utf-8"), re.MULTILINE):
        leaks += [f"SBATCH_{suffix}" for suffix in (name.upper().replace("-", "_"), *_OVERRIDDEN_BY.get(name, ()))]
    try:
        answer = call("sbatch", "--parsable", script, without=leaks)
    except Failure as error:
        raise Refusal(f"{error}\nCheck the config's slurm section. The script is {script}.") from None
    if not (jobs := re.findall(r"^(\d+)(?:;\S+)?$", answer, re.MULTILINE)):
        raise Failure(f"sbatch gave no job id, but {answer.strip()!r}. Look at squeue before you submit again.")
    return jobs[-1]


def call(*command: str, without: Container[str] = ()) -> str:
    env = {name: value for name, value in os.environ.items() if not (_FILTERS.match(name) or name in without)}
    # The command inherits the mask. A requeue sends SIGTERM to all of the job's processes, and would end it midway.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1))
    try:
        done = subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"cannot run {command[0]}: {error}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        raise Failure(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
