"""The user's jobs in Slurm's queue, and how to stop one for good."""

from typing import NamedTuple

from .commands import call


class Job(NamedTuple):
    id: str
    state: str
    reason: str
    command: str  # of a batch job, its script

    @property
    def waits(self) -> bool:
        return self.state not in ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT")


def own_jobs() -> list[Job]:
    lines = call("squeue", "--noheader", "--me", "--all", "--format=%A|%T|%r|%o").splitlines()
    return [Job(*fields) for line in lines if len(fields := line.split("|", 3)) == 4 and fields[0].isdecimal()]


def cancel(job: str) -> None:
    call("scancel", job)


def save_and_end(job: str) -> None:
    """The signal alone would make `ithaca keep` requeue the job, and a plain scancel may not wait for the save."""
    call("scontrol", "update", f"JobId={job}", "Requeue=0")
    call("scancel", "--signal=USR1", job)
