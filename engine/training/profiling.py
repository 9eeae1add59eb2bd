"""Traces and memory snapshots of the steps and ranks that the `profile` section names."""

import gzip
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

from ...parallel_state import torch_private
from ..config.run import ProfileConfig
from ..job.job import Job
from ..job.team import Team
from ..watch.stopwatch import Stopwatch
from ..watch.table import table
from ..watch.trace import STEP, cpu_memory, time_split

MEMORY_EVENTS = 1_000_000  # A GPU's snapshot keeps this many of the newest.
COLUMNS = {
    "step_s": "step",
    "compute_s": "compute",
    "collectives_s": "collectives",
    "data_s": "data",
    "save_s": "saving",
    "valid_s": "validation",
    "other_s": "other",
}


class Profiler:
    """All ranks make one, and enter each step together."""

    def __init__(self, settings: ProfileConfig, run_dir: Path, job: Job, note: Callable[[str], None]) -> None:
        self._settings, self._job, self._note = settings, job, note
        self._folder, self._on_gpu = run_dir / "profile", job.device.type == "cuda"
        self._chosen = job.rank in settings.ranks or "all" in settings.ranks

    @contextmanager
    def step(self, step: int, stopwatch: Stopwatch) -> Iterator[None]:
        """Starting and writing out are kept off the stopwatch, and out of the other ranks' traces."""
        if step not in self._settings.steps:
            yield
            return
        job, synchronize = self._job, torch.get_device_module(self._job.device).synchronize
        stem = self._folder / f"step-{step:06}-rank-{job.rank}"
        with ExitStack() as stack:
            with stopwatch.paused(), job.long_phase("profiling"):
                synchronize()
                profiler = self._start(stack, stem) if self._chosen else None
                dist.barrier(job.host_group)
            with record_function(STEP):
                yield
                synchronize()
            with stopwatch.paused(), job.long_phase("profiling"):
                stack.close()
                self._report(step, lambda: self._write(profiler, stem) if profiler else None)

    def _start(self, stack: ExitStack, stem: Path) -> profile:
        settings = self._settings
        with suppress(OSError):  # Writing will say what is wrong.
            self._folder.mkdir(exist_ok=True)
        if settings.memory and self._on_gpu:
            torch_private.record_cuda_memory(stacks="python", max_entries=MEMORY_EVENTS)
            stack.callback(torch_private.record_cuda_memory, None)
            # Also when the step runs out of memory, which is when a snapshot is wanted most.
            stack.callback(self._write_gpu_memory, stem)
        profiler = profile(
            activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu],
            profile_memory=settings.memory and not self._on_gpu,
            record_shapes=settings.details,
            with_stack=settings.details,
        )
        return stack.enter_context(profiler)

    def _write_gpu_memory(self, stem: Path) -> None:
        with suppress(OSError):
            torch_private.dump_cuda_memory(f"{stem}.memory.pickle")

    def _write(self, profiler: profile, stem: Path) -> dict[str, float]:
        profiler.export_chrome_trace(trace := f"{stem}.trace.json.gz")
        with gzip.open(trace, "rt", encoding="utf-8", errors="replace") as file:
            events = json.load(file, strict=False)["traceEvents"]
        if self._settings.memory and not self._on_gpu:
            Path(f"{stem}.memory.json").write_text(json.dumps(cpu_memory(events), indent=1))
        return time_split(events, self._on_gpu)

    def _report(self, step: int, write: Callable[[], dict[str, float] | None]) -> None:
        try:
            splits = {rank: split for rank, split in enumerate(Team(self._job.host_group).gather(write)) if split}
            if self._job.rank == 0:
                rows = ([str(rank), *(f"{split[key]:.3f}" for key in COLUMNS)] for rank, split in splits.items())
                title = f"Step {step} in seconds, from the traces in {self._folder}:"
                self._note(table(title, ["rank", *COLUMNS.values()], rows))
                stored = {"step": step, "ranks": [{"rank": rank} | split for rank, split in splits.items()]}
                (self._folder / f"step-{step:06}.json").write_text(json.dumps(stored, indent=1))
        except Exception as error:  # A profile is no reason to end a run, and all ranks get the same error.
            self._note(f"warning: the profile of step {step} could not be written to {self._folder}: {error}")
